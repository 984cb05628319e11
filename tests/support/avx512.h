// The AVX-512 instructions that the kernels use, in plain C++ from Intel's descriptions, so that
// any x86-64 machine can test the code for them. -DNARROW adds the bfloat16 and VNNI instructions.
#pragma GCC optimize("O1")  // Unrolling the emulation would take half a minute.
#include <immintrin.h>

#include <atomic>
#include <cstdint>
#include <cstring>

#define __AVX512F__ 1
#define __AVX512BW__ 1
#ifdef NARROW
#define __AVX512BF16__ 1
#define __AVX512VNNI__ 1
#endif
#define asm(...) (void)0

template <class T, class V>
T lane(V vector, int i) {
  T value;
  std::memcpy(&value, reinterpret_cast<char*>(&vector) + i * sizeof value, sizeof value);
  return value;
}

template <class V, class Function>
V each(Function function) {
  decltype(function(0)) lanes[sizeof(V) / sizeof function(0)];
  for (auto& value : lanes) value = function(&value - lanes);
  V result;
  std::memcpy(&result, lanes, sizeof result);
  return result;
}

inline float widened(__m512bh x, int i) { return lane<float>(uint32_t{lane<uint16_t>(x, i)} << 16, 0); }

#define _mm512_set1_ps(x) each<__m512>([&](int) { return float(x); })
#define _mm512_max_ps(a, b) each<__m512>([p = a, q = b](int i) { return p[i] > q[i] ? p[i] : q[i]; })
#define _mm512_fmadd_ps(a, b, c) each<__m512>([p = a, q = b, r = c](int i) { return __builtin_fmaf(p[i], q[i], r[i]); })
#define _mm512_cvtepi8_epi16(...) each<__m512i>([p = __m256i(__VA_ARGS__)](int i) { return int16_t{lane<int8_t>(p, i)}; })

template <class A, class B, int count>
__m512i dot(__m512i sum, __m512i a, __m512i b) {
  return each<__m512i>([&](int i) {
    int32_t total = lane<int32_t>(sum, i);
    for (int j = count * i; j < count * (i + 1); j++) total += lane<A>(a, j) * lane<B>(b, j);
    return total;
  });
}
#define _mm512_madd_epi16(a, b) dot<int16_t, int16_t, 2>(__m512i{}, a, b)
#define _mm512_dpbusd_epi32 dot<uint8_t, int8_t, 4>

inline __m512 dot_bfloat16(__m512 sum, __m512bh a, __m512bh b) {
  return each<__m512>([&](int i) {
    return sum[i] + widened(a, 2 * i + 1) * widened(b, 2 * i + 1) + widened(a, 2 * i) * widened(b, 2 * i);
  });
}
#define _mm512_dpbf16_ps dot_bfloat16
