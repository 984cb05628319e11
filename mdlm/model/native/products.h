// Multiplies float32 rows [N, I] by several matrices [O, I], where they lie in memory.
// The inputs are the rows, the matrices and, for int8, each matrix's scales [O].
#pragma once

#include "formats.h"

#ifndef AHEAD
#define AHEAD 8192
#endif
#ifndef TASKB
#define TASKB 65536
#endif

template <class Format>
void products(const Call& call) {
  using Weight = typename Format::Weight;
  using Input = typename Format::Input;
  constexpr Index kTaskBytes = TASKB;
  const Index rows = call.input(0).dims[0], size = call.input(0).dims[1], matrices = call.outputs();

  static thread_local Scratch for_inputs, for_rescales;
  Input* inputs = for_inputs.get<Input>(rows * size);
  Rescale* rescales = for_rescales.get<Rescale>(rows);
  call.parallel(ceil_div(rows, 16), [&](Index task) {
    const float* x = static_cast<float*>(call.input(0).data);
    for (Index row = 16 * task; row < least(16 * task + 16, rows); row++)
      rescales[row] = Format::prepare(x + row * size, size, inputs + row * size);
  });

  // A task takes `columns` output columns of one matrix, whose weights stay in the cache.
  const Index columns = 16 * ceil_div(kTaskBytes, 16 * size * sizeof(Weight));
  auto tasks_of = [&](Index matrix) { return ceil_div(call.output(matrix).dims[1], columns); };
  Index tasks = 0;
  for (Index matrix = 0; matrix < matrices; matrix++) tasks += tasks_of(matrix);

  call.parallel(tasks, [&](Index task) {
    Index matrix = 0;
    while (task >= tasks_of(matrix)) task -= tasks_of(matrix++);
    const Index width = call.output(matrix).dims[1], end = least(width, (task + 1) * columns);
    const Weight* weights = static_cast<Weight*>(call.input(1 + matrix).data);
    float* out = static_cast<float*>(call.output(matrix).data);

    for (Index row = 0; row < rows; row += kTileRows) {
      with_constant<kTileRows>(rows - row, [&](auto count) {
        for (Index next = task * columns; next < end; next += 4) {
          const Index column = least(next, width - 4);  // The last tile may overlap the one before.
          auto store = [&](int i, auto total) {
            Vector<float, 4> result;
            if constexpr (sizeof(Weight) == 1) {
              const float* scales = static_cast<float*>(call.input(1 + matrices + matrix).data);
              result = __builtin_convertvector(total - rescales[row + i].offset, decltype(result));
              result *= rescales[row + i].scale * read<decltype(result)>(scales + column);
            } else {
              result = total;
            }
            write(out + (row + i) * width + column, result);
          };
          const Weight* w = weights + column * size;
          if (row == 0) {
            tile<Format, count, AHEAD>(w, inputs, size, store);
          } else {
            tile<Format, count>(w, inputs + row * size, size, store);
          }
        }
      });
    }
  });
}
