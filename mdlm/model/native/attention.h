// Grouped-query attention of a few float32 queries, which reads the cache where it lies and skips
// the slots that no query sees. The inputs are the queries [B, L, H, K] and then, for each part,
// keys and values [N, B, G, S, K], a mask [B, L, S], and the index of the layer among N.
#pragma once

#include "formats.h"

// Returns e^x for x <= 0, as 2^n e^r with a Taylor series for r in [-ln 2 / 2, ln 2 / 2].
inline Floats exponential(Floats x) {
  Floats n = (x * 1.44269504f + 12582912.f) - 12582912.f;  // Adding 1.5 * 2^23 rounds.
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = r / 5040 + 1.f / 720;
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  Floats power = (Floats)((__builtin_convertvector(n, Ints) + 127) << 23);
  return x < -87 ? Floats{} : series * power;
}

// The keys and values of one part that a task's queries see, and where their scores start.
struct Span {
  const float *keys, *values;
  const bool* masks[kTileRows];
  Index begin, end, scores;
};

template <int rows>
void attend(const float* const* queries, float* const* outputs, const Span* spans, Index parts, Index size) {
  static thread_local Scratch scratch;
  const Span& last = spans[parts - 1];
  const Index used = last.scores + last.end - last.begin, stride = kLanes * ceil_div(used, kLanes);
  float *q = scratch.get<float>(rows * (size + stride) + 4 * size), *scores = q + rows * size;
  float* spare = scores + rows * stride;
  const float scale = 1 / __builtin_sqrtf(size);
  for (int row = 0; row < rows; row++) {
    for (Index i = 0; i < size; i++) q[row * size + i] = queries[row][i] * scale;
    for (Index i = used; i < stride; i++) scores[row * stride + i] = -1e30f;
  }

  for (const Span* span = spans; span <= &last; span++) {
    for (Index slot = span->begin; slot < span->end; slot += 4) {
      const float* keys = span->keys + slot * size;
      const Index count = least(4, span->end - slot);
      if (count < 4) keys = static_cast<float*>(std::memcpy(spare, keys, count * size * sizeof *keys));
      tile<Float32, rows, true>(keys, size, 8 * size, q, size, [&](int row, Vector<float, 4> total) {
        float* to = scores + row * stride + span->scores + slot - span->begin;
        for (int i = 0; i < count; i++) to[i] = span->masks[row][slot + i] ? total[i] : -1e30f;
      });
    }
  }

  float inverses[rows];
  for (int row = 0; row < rows; row++) {
    float *own = scores + row * stride, top = -1e30f, total = 0;
    Floats tops = Floats{} + top, sum = {};
    for (Index i = 0; i < stride; i += kLanes) tops = SIMD(max_ps)(tops, read<Floats>(own + i));
    for (int i = 0; i < kLanes; i++) top = tops[i] > top ? tops[i] : top;
    for (Index i = 0; i < stride; i += kLanes) {
      Floats weights = exponential(read<Floats>(own + i) - top);
      write(own + i, weights);
      sum += weights;
    }
    for (int i = 0; i < kLanes; i++) total += sum[i];
    inverses[row] = used ? 1 / total : 0;
  }

  constexpr int kVectors = 32 / kLanes;
  for (Index at = 0; at < size; at += 32) {
    Floats sums[rows][kVectors] = {};
    for (const Span* span = spans; span <= &last; span++) {
      for (Index slot = span->begin; slot < span->end; slot++) {
        const float* values = span->values + slot * size + at;
        if (at == 0) for (Index i = 0; i < size; i += 16) __builtin_prefetch(values + 8 * size + i);
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
          Floats weight = SIMD(set1_ps)(scores[row * stride + span->scores + slot - span->begin]);
#pragma GCC unroll 8
          for (int i = 0; i < kVectors; i++) sums[row][i] = Float32::add(sums[row][i], weight, values + i * kLanes);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; i++) write(outputs[row] + at + i * kLanes, sums[row][i] * inverses[row]);
    }
  }
}

inline void attention(const Call& call) {
  const Index* shape = call.input(0).dims;
  const Index batch = shape[0], length = shape[1], heads = shape[2], size = shape[3];
  const Index parts = call.inputs() / 4, groups = call.input(1).dims[2], shared = heads / groups;
  // The query heads that share a K/V head are one run of queries, which is split into tasks.
  const Index queries = length * shared, tasks = ceil_div(queries, kTileRows);

  call.parallel(batch * groups * tasks, [&](Index task) {
    const Index b = task / tasks / groups, group = task / tasks % groups, first = task % tasks * kTileRows;
    const Index rows = least(kTileRows, queries - first);
    const float* inputs[kTileRows];
    float* outputs[kTileRows];
    for (Index row = 0; row < rows; row++) {
      const Index slot = (first + row) / shared, head = group * shared + (first + row) % shared;
      const Index offset = ((b * length + slot) * heads + head) * size;
      inputs[row] = call.data<float>(0) + offset;
      outputs[row] = call.result<float>(0) + offset;
    }

    Span spans[2];
    for (Index part = 0, scores = 0; part < parts; part++) {
      auto input = [&](int i) -> XLA_FFI_Buffer& { return call.input(1 + 4 * part + i); };
      const Index slots = input(0).dims[3], layer = *static_cast<int32_t*>(input(3).data);
      const Index offset = ((layer * batch + b) * groups + group) * slots * size;
      Span& span = spans[part];
      span = {static_cast<float*>(input(0).data) + offset, static_cast<float*>(input(1).data) + offset,
              {}, 0, slots, scores};
      for (Index row = 0; row < rows; row++)
        span.masks[row] = static_cast<bool*>(input(2).data) + (b * length + (first + row) / shared) * slots;
      auto seen = [&](Index slot) {
        bool any = false;
        for (Index row = 0; row < rows; row++) any |= span.masks[row][slot];
        return any;
      };
      while (span.end > 0 && !seen(span.end - 1)) span.end--;
      while (span.begin < span.end && !seen(span.begin)) span.begin++;
      scores += span.end - span.begin;
    }
    with_constant<kTileRows>(rows, [&](auto count) { attend<count>(inputs, outputs, spans, parts, size); });
  });
}
