// AVX-512, with or without VNNI and BF16. generic.h explains the constants, and portable.h the
// functions.
#pragma once

#include <immintrin.h>

namespace chitu {

constexpr int kLanes = 16;
constexpr bool kHasByteDot = true, kHasByteLookUp = true;

}  // namespace chitu

#include "simd/vectors.h"

namespace chitu {

CHITU_INLINE Words widen(Halves h) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h)));
}

CHITU_INLINE Words widen(Bytes b) { return Words(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(b))); }

CHITU_INLINE Floats from_float16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }

CHITU_INLINE Halves to_float16(Floats v) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
}

CHITU_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

CHITU_INLINE Floats look_up(const float* table, Words i) {
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(i), load_bytes<Floats>(table));
}

CHITU_INLINE Octets look_up(const uint8_t* table, Octets i) {
  const auto repeated = _mm512_maskz_broadcast_i32x4(0xffff, load_bytes<__m128i>(table));
  return Octets(_mm512_shuffle_epi8(repeated, __m512i(i)));
}

#if defined(__AVX512VNNI__)
constexpr int kByteDotExcess = 128;

CHITU_INLINE Ints byte_dot_add(Words weights, Words x, Ints c) {
  asm("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(weights), "v"(x));  // GCC copies c for the intrinsic
  return c;
}
#else
constexpr int kByteDotExcess = 0;

CHITU_INLINE Ints byte_dot_add(Words weights, Words x, Ints c) {
  // With the signs moved to x, a pair of products fits 16 bits.
  const auto w = __m512i(weights ^ 0x80808080);
  const auto signed_x =
      _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(w), __m512i{}, __m512i(x));
  const auto pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_x);
  c += Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  asm("" : "+v"(c));  // or GCC reorders the additions, and runs out of registers
  return c;
}
#endif

#if defined(__AVX512BF16__)
constexpr bool kHasPairDot = true;
constexpr int kTileRows = 14;
constexpr int kMaxPanels = 1;  // several gain nothing on Zen 5, and lose a seventh on Zen 4

CHITU_INLINE Halves to_bfloat16(Floats v) { return Halves(_mm512_cvtneps_pbh(v)); }

CHITU_INLINE Words to_bfloat16(Floats first, Floats second) {
  return Words(_mm512_cvtne2ps_pbh(second, first));
}

CHITU_INLINE Words make_pairs(Floats low, Floats high) {
  const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
  return Words(_mm512_permutexvar_epi16(__m512i(order), __m512i(to_bfloat16(low, high))));
}

CHITU_INLINE Floats pair_dot_add(Words a, Words b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
#else
constexpr bool kHasPairDot = false;
constexpr int kTileRows = 12, kMaxPanels = 4;
#endif

}  // namespace chitu
