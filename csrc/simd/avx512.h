// AVX-512, with or without VNNI and BF16. generic.h explains the constants, and portable.h the
// functions.
#pragma once

#include <immintrin.h>

namespace chitu {

constexpr int kLanes = 16;
constexpr bool kHasByteLookUp = true, kHasByteMatrices = false, kQuadDotIsSigned = false;

}  // namespace chitu

#include "simd/vectors.h"

namespace chitu {

CHITU_INLINE Words widen(Halves h) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h)));
}

CHITU_INLINE Words widen(Bytes b) { return Words(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(b))); }

CHITU_INLINE Bytes low_bytes(Words w) {
  return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(w)));
}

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

CHITU_INLINE Shorts unsigned_byte_pairs(Words a, Words b) {
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

CHITU_INLINE Shorts signed_byte_pairs(Words a, Words b) {
  const auto negative = _mm512_movepi8_mask(__m512i(a));
  const auto flipped = _mm512_mask_sub_epi8(__m512i(b), negative, __m512i{}, __m512i(b));
  return unsigned_byte_pairs(Words(_mm512_abs_epi8(__m512i(a))), Words(flipped));
}

CHITU_INLINE Ints add_pairs(Shorts s) {
  return Ints(_mm512_madd_epi16(__m512i(s), _mm512_set1_epi16(1)));
}

#if defined(__AVX512VNNI__)
constexpr bool kHasQuadDot = true;

CHITU_INLINE Ints quad_dot_add(Words a, Words b, Ints c) {
  asm("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));  // GCC copies c for the intrinsic
  return c;
}
#else
constexpr bool kHasQuadDot = false;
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
