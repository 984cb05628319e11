// Vector arithmetic for each format of weights. Only this file depends on the instruction set.
//
// A format has the types `Weight`, `Input` and `Sum`, and these functions:
//   prepare  converts a row of float32 inputs, and returns how to rescale its sums;
//   load     reads `kWidth` weights, which are one of the `kParts` parts of a step;
//   add      multiplies them by as many inputs, and adds the products to a vector of sums.
#pragma once

#include "runtime.h"

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define WIDE 1
#define SIMD(name) _mm512_##name
using Bits = __m512i;
using HalfBits = __m256i;
#else
#define WIDE 0
#define SIMD(name) _mm256_##name
using Bits = __m256i;
using HalfBits = __m128i;
#endif

constexpr int kLanes = sizeof(Bits) / 4;
constexpr int kTileRows = WIDE ? 6 : 3;  // As many rows of four sums as leave registers to spare.

template <class T, int count>
using Vector [[gnu::vector_size(count * sizeof(T))]] = T;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;

template <class V>
inline V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Adds a vector's upper half to its lower half, until it has `bytes` bytes.
template <int bytes, class T, class V>
inline Vector<T, bytes / sizeof(T)> folded(V x) {
  if constexpr (sizeof x == bytes) {
    return x;
  } else {
    using Half = Vector<T, sizeof x / sizeof(T) / 2>;
    union { V whole; Half halves[2]; } parts = {x};
    return folded<bytes, T>(parts.halves[0] + parts.halves[1]);
  }
}

// Returns the total of each of four vectors.
inline Vector<float, 4> totals(const Floats* x) {
  auto half = [&](int i) { return folded<32, float>(x[i]); };
  __m256 first = _mm256_hadd_ps(half(0), half(1)), second = _mm256_hadd_ps(half(2), half(3));
  return folded<16, float>(_mm256_hadd_ps(first, second));
}

inline Vector<int32_t, 4> totals(const Ints* x) {
  auto half = [&](int i) { return (__m256i)folded<32, int32_t>(x[i]); };
  __m256i first = _mm256_hadd_epi32(half(0), half(1)), second = _mm256_hadd_epi32(half(2), half(3));
  return folded<16, int32_t>((Vector<int32_t, 8>)_mm256_hadd_epi32(first, second));
}

// A row's products are `(sum - offset) * scale`.
struct Rescale {
  float scale = 1;
  int32_t offset = 0;
};

struct Float32 {
  using Weight = float;
  using Input = float;
  using Sum = Floats;
  static constexpr int kWidth = kLanes, kParts = 1;

  static Rescale prepare(const float* x, Index size, Input* to) {
    std::memcpy(to, x, size * sizeof *x);
    return {};
  }
  static Floats load(const Weight* w, int) { return read<Floats>(w); }
  static Sum add(Sum sum, Floats w, const Input* x) { return SIMD(fmadd_ps)(w, read<Floats>(x), sum); }
};

// Rounds to the nearest bfloat16, with ties to even, and returns it in the upper 16 bits.
inline uint32_t rounded(float x) {
  uint32_t bits = read<uint32_t>(&x);
  return x != x ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

#if WIDE && defined(__AVX512BF16__)
struct BFloat16 {
  using Weight = uint16_t;
  using Input = uint16_t;
  using Sum = Floats;
  static constexpr int kWidth = 2 * kLanes, kParts = 1;

  static Rescale prepare(const float* x, Index size, Input* to) {
    for (Index i = 0; i < size; i++) to[i] = rounded(x[i]) >> 16;
    return {};
  }
  static __m512bh load(const Weight* w, int) { return read<__m512bh>(w); }
  static Sum add(Sum sum, __m512bh w, const Input* x) { return _mm512_dpbf16_ps(sum, w, read<__m512bh>(x)); }
};
#else
// A shift widens the even weights to float32, and a mask the odd ones. The inputs are in that order.
struct BFloat16 : Float32 {
  using Weight = uint16_t;
  static constexpr int kParts = 2;

  static Rescale prepare(const float* x, Index size, Input* to) {
    for (Index at = 0; at < size; at += 2 * kLanes) {
      for (int i = 0; i < kLanes; i++) {
        write(to + at + i, rounded(x[at + 2 * i]));
        write(to + at + kLanes + i, rounded(x[at + 2 * i + 1]));
      }
    }
    return {};
  }
  static Floats load(const Weight* w, int part) {
    return (Floats)(part ? read<Words>(w) & 0xffff0000 : read<Words>(w) << 16);
  }
};
#endif

// Rotates and rounds a row as `quantize_rows` in int8.py does. Returns its scale and its total.
template <class Input>
inline Rescale quantize(const float* x, Index size, Input* to) {
  static thread_local Scratch scratch;
  float* rotated = scratch.get<float>(size);
  Ints most = {};  // Magnitudes are ordered as their bits are, with NaN above all.
  for (Index at = 0; at < size; at += 64) {  // The fast Walsh-Hadamard transform.
    float a[64], b[64];
    std::memcpy(a, x + at, sizeof a);
    for (int round = 0; round < 3; round++) {
      for (int i = 0; i < 32; i++) b[i] = a[2 * i] + a[2 * i + 1], b[32 + i] = a[2 * i] - a[2 * i + 1];
      for (int i = 0; i < 32; i++) a[i] = b[2 * i] + b[2 * i + 1], a[32 + i] = b[2 * i] - b[2 * i + 1];
    }
    for (int i = 0; i < 64; i += kLanes) {
      Floats value = read<Floats>(a + i) / 8;
      write(rotated + at + i, value);
      Ints magnitude = (Ints)value & 0x7fffffff;
      most = magnitude > most ? magnitude : most;
    }
  }
  const float smallest = 1e-30f;
  int32_t largest = read<int32_t>(&smallest);
  for (int i = 0; i < kLanes; i++) largest = most[i] > largest ? most[i] : largest;
  Rescale result = {read<float>(&largest) / 127, 0};
  for (Index i = 0; i < size; i++) {
    to[i] = static_cast<int32_t>(__builtin_rintf(rotated[i] / result.scale));
    result.offset += to[i];
  }
  return result;
}

#if WIDE && defined(__AVX512VNNI__)
// The instruction takes one unsigned operand, so 128 is added to each weight and taken out again.
struct Int8 {
  using Weight = int8_t;
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kWidth = 4 * kLanes, kParts = 1;

  static Rescale prepare(const float* x, Index size, Input* to) {
    Rescale result = quantize(x, size, to);
    return {result.scale, 128 * result.offset};
  }
  static Bits load(const Weight* w, int) { return (Bits)(read<Words>(w) ^ 0x80808080); }
  static Sum add(Sum sum, Bits w, const Input* x) { return (Sum)_mm512_dpbusd_epi32((Bits)sum, w, read<Bits>(x)); }
};
#else
// Both operands are widened to 16 bits, since the 8-bit instruction saturates.
struct Int8 {
  using Weight = int8_t;
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kWidth = 2 * kLanes, kParts = 1;

  static Rescale prepare(const float* x, Index size, Input* to) { return {quantize(x, size, to).scale, 0}; }
  static Bits load(const Weight* w, int) { return SIMD(cvtepi8_epi16)(read<HalfBits>(w)); }
  static Sum add(Sum sum, Bits w, const Input* x) { return sum + (Sum)SIMD(madd_epi16)(w, read<Bits>(x)); }
};
#endif

// Multiplies four rows of weights, `stride` apart, by `rows` rows of inputs, all of `size` values.
// Passes each input row's four totals to `store`. Their order of additions depends only on `size`.
// With `prefetch`, the weights that lie `ahead` further on are fetched into the cache meanwhile.
template <class Format, int rows, bool prefetch, class Store>
inline void tile(const typename Format::Weight* w, Index stride, Index ahead,
                 const typename Format::Input* x, Index size, Store store) {
  typename Format::Sum sums[rows][4] = {};
  for (Index at = 0; at < size; at += Format::kWidth * Format::kParts) {
    if (prefetch && at * sizeof *w % 64 == 0)
      for (int column = 0; column < 4; column++) __builtin_prefetch(w + column * stride + at + ahead);
#pragma GCC unroll 8
    for (int part = 0; part < Format::kParts; part++) {
#pragma GCC unroll 8
      for (int column = 0; column < 4; column++) {
        auto weights = Format::load(w + column * stride + at, part);
        if (rows > 1) asm("" : "+v"(weights));  // Loads them once, and not for each row.
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
          const auto* inputs = x + row * size + at + part * Format::kWidth;
          sums[row][column] = Format::add(sums[row][column], weights, inputs);
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < rows; row++) store(row, totals(sums[row]));
}

// Calls `function` with the smaller of `count` and `most` as a compile-time constant.
template <int most, class Function>
inline void with_constant(Index count, Function function) {
  if constexpr (most > 1) {
    if (count < most) return with_constant<most - 1>(count, function);
  }
  function(std::integral_constant<int, most>{});
}
