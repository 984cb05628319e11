// Multiplies float32 rows [N, I] by several matrices [O, I], where they lie in memory.
// The inputs are the rows, the matrices and, for int8, each matrix's scales [O].
#pragma once

#include "formats.h"

template <class Format>
void products(const Call& call) {
  using Weight = typename Format::Weight;
  using Input = typename Format::Input;
  const Index rows = call.input(0).dims[0], size = call.input(0).dims[1], matrices = call.outputs();

  static thread_local Scratch for_inputs, for_rescales;
  Input* inputs = for_inputs.get<Input>(rows * size);
  Rescale* rescales = for_rescales.get<Rescale>(rows);
  call.parallel(ceil_div(rows, 16), [&](Index task) {
    const float* x = call.data<float>(0);
    for (Index row = 16 * task; row < least(16 * task + 16, rows); row++)
      rescales[row] = Format::prepare(x + row * size, size, inputs + row * size);
  });

  // A tile computes four columns of the output. If one pass over the weights serves all rows, only
  // the memory's speed counts, and that is highest for columns from four quarters of the matrix.
  const bool streams = rows <= kTileRows;
  const Index tiles = 4 * ceil_div(4096, size * sizeof(Weight));  // A task's 64 kB stay in the cache.
  auto tiles_of = [&](Index matrix) {
    const Index width = call.output(matrix).dims[1];
    return streams ? width / 4 + width % 4 : ceil_div(width, 4);
  };
  Index tasks = 0;
  for (Index matrix = 0; matrix < matrices; matrix++) tasks += ceil_div(tiles_of(matrix), tiles);

  call.parallel(tasks, [&](Index task) {
    Index matrix = 0;
    while (task * tiles >= tiles_of(matrix)) task -= ceil_div(tiles_of(matrix++), tiles);
    const Index width = call.output(matrix).dims[1], gap = streams ? width / 4 : 1;
    const Index end = least(tiles_of(matrix), (task + 1) * tiles);
    const Index ahead = streams ? 512 / sizeof(Weight) : 8 * size;
    const float* scales = sizeof(Weight) == 1 ? call.data<float>(1 + matrices + matrix) : nullptr;
    const Weight* weights = call.data<Weight>(1 + matrix);
    float* out = call.result<float>(matrix);

    for (Index row = 0; row < rows; row += kTileRows) {
      with_constant<kTileRows>(rows - row, [&](auto count) {
        for (Index number = task * tiles; number < end; number++) {
          // Tiles overlap if four does not divide the width, and then write the same values.
          const Index column = streams ? number : least(4 * number, width - 4);
          auto store = [&](int i, auto total) {
            Vector<float, 4> result;
            if constexpr (sizeof(Weight) == 1) {
              const float* own = scales + column;
              result = __builtin_convertvector(total - rescales[row + i].offset, decltype(result));
              result *= rescales[row + i].scale * decltype(result){own[0], own[gap], own[2 * gap], own[3 * gap]};
            } else {
              result = total;
            }
            float* to = out + (row + i) * width + column;
            if (!streams) return write(to, result);
            for (int j = 0; j < 4; j++) to[j * gap] = result[j];
          };
          const Weight* w = weights + column * size;
          if (row == 0) {
            tile<Format, count, true>(w, gap * size, ahead, inputs, size, store);
          } else {
            tile<Format, count, false>(w, size, 0, inputs + row * size, size, store);
          }
        }
      });
    }
  });
}
