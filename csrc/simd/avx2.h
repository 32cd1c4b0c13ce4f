// AVX2, with FMA and F16C. generic.h explains the constants, and portable.h the functions.
#pragma once

#include <immintrin.h>

namespace chitu {

constexpr int kLanes = 8, kTileRows = 6, kMaxPanels = 4;
constexpr bool kHasPairDot = false, kHasQuadDot = false, kHasByteLookUp = true;
constexpr bool kHasByteMatrices = false, kQuadDotIsSigned = false;

}  // namespace chitu

#include "simd/vectors.h"

namespace chitu {

CHITU_INLINE Words widen(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }

CHITU_INLINE Words widen(Bytes b) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(b))));
}

CHITU_INLINE Bytes low_bytes(Words w) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(w), _mm256_set1_epi32(0x0c080400));
  const __m128i both =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return Bytes(_mm_cvtsi128_si64(both));
}

CHITU_INLINE Floats from_float16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }

CHITU_INLINE Halves to_float16(Floats v) {
  return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

CHITU_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

CHITU_INLINE Shorts unsigned_byte_pairs(Words a, Words b) {
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

CHITU_INLINE Shorts signed_byte_pairs(Words a, Words b) {
  return unsigned_byte_pairs(Words(_mm256_abs_epi8(__m256i(a))),
                             Words(_mm256_sign_epi8(__m256i(b), __m256i(a))));
}

CHITU_INLINE Ints add_pairs(Shorts s) {
  return Ints(_mm256_madd_epi16(__m256i(s), _mm256_set1_epi16(1)));
}

CHITU_INLINE Floats look_up(const float* table, Words i) {
  const auto half = [&](int at) {
    return _mm256_permutevar8x32_ps(load_bytes<Floats>(table + at), __m256i(i));
  };
  return _mm256_blendv_ps(half(0), half(8), Floats(i << 28));
}

CHITU_INLINE Octets look_up(const uint8_t* table, Octets i) {
  const auto repeated = _mm256_broadcastsi128_si256(load_bytes<__m128i>(table));
  return Octets(_mm256_shuffle_epi8(repeated, __m256i(i)));
}

}  // namespace chitu
