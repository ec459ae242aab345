// Compiles the header that `STATEOPS_FOR_EACH_ISA` names once for each instruction set, each time
// in a namespace with that set's vectors: `V` of floats, `I` of integers and `H` of 16-bit
// patterns.

#include "cpu.h"
#include "floats.h"

#define STATEOPS_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define STATEOPS_TARGET(features) \
  STATEOPS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define STATEOPS_END_TARGET STATEOPS_PRAGMA(clang attribute pop)
#else
#define STATEOPS_TARGET(features) \
  STATEOPS_PRAGMA(GCC push_options) STATEOPS_PRAGMA(GCC target(features))
#define STATEOPS_END_TARGET STATEOPS_PRAGMA(GCC pop_options)
#endif

#define STATEOPS_VECTORS(lanes)                               \
  inline constexpr int kLanes = lanes;                        \
  typedef float V __attribute__((vector_size(4 * lanes)));    \
  typedef int32_t I __attribute__((vector_size(4 * lanes)));  \
  typedef uint16_t H __attribute__((vector_size(2 * lanes))); \
  typedef uint8_t B __attribute__((vector_size(lanes)));

// `Pairs` adds each two neighbouring lanes: those of `a`, and then those of `b`.
namespace stateops::portable {
STATEOPS_VECTORS(4)
inline V Fma(V a, V b, V c) { return a * b + c; }
inline V Pairs(V a, V b) { return V{a[0], a[2], b[0], b[2]} + V{a[1], a[3], b[1], b[3]}; }
inline H Widen(B x) { return __builtin_convertvector(x, H); }
inline V FromBFloat16(H x) {
  return (V)(I{int16_t(x[0]), int16_t(x[1]), int16_t(x[2]), int16_t(x[3])} * 65536);
}
inline V FromFloat16(H x) {
  const uint16_t bits[] = {x[0], x[1], x[2], x[3]};
  const Float16 read{bits};
  return V{read(0), read(1), read(2), read(3)};
}
inline V FromInt8(B x) {
  return __builtin_convertvector((__builtin_convertvector(x, I) ^ 128) - 128, V);
}
#include STATEOPS_FOR_EACH_ISA
}  // namespace stateops::portable

#ifdef STATEOPS_X86
STATEOPS_TARGET("avx2,fma,f16c")
namespace stateops::avx2 {
STATEOPS_VECTORS(8)
inline V Fma(V a, V b, V c) { return _mm256_fmadd_ps(a, b, c); }
inline V Pairs(V a, V b) { return (V)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xD8); }
inline H Widen(B x) { return (H)_mm_cvtepu8_epi16(_mm_cvtsi64_si128((int64_t)x)); }
inline V FromBFloat16(H x) { return (V)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)x), 16); }
inline V FromFloat16(H x) { return _mm256_cvtph_ps((__m128i)x); }
inline V FromInt8(B x) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)));
}
#include STATEOPS_FOR_EACH_ISA
}  // namespace stateops::avx2
STATEOPS_END_TARGET

STATEOPS_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace stateops::avx512 {
STATEOPS_VECTORS(16)
// The masked forms compile to the plain instructions, whose own intrinsics make GCC 12 warn.
inline constexpr __mmask16 kAll = 0xFFFF;
inline V Fma(V a, V b, V c) { return _mm512_fmadd_ps(a, b, c); }
inline V Pairs(V a, V b) {
  const I even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, (__m512i)even, b) +
         _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}
inline H Widen(B x) { return (H)_mm256_cvtepu8_epi16((__m128i)x); }
inline V FromBFloat16(H x) {
  return (V)_mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, (__m256i)x), 16);
}
inline V FromFloat16(H x) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)x); }
inline V FromInt8(B x) {
  return _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, (__m128i)x));
}
#include STATEOPS_FOR_EACH_ISA
}  // namespace stateops::avx512
STATEOPS_END_TARGET

#define STATEOPS_DISPATCH(isa, name) \
  (isa == Isa::kAvx512 ? avx512::name : isa == Isa::kAvx2 ? avx2::name : portable::name)
#else
#define STATEOPS_DISPATCH(isa, name) portable::name
#endif
