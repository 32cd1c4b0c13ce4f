// One vector type and its few operations. Only amx.h also names an instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define CHITU_INLINE [[gnu::always_inline]] inline
#define CHITU_UNROLL _Pragma("GCC unroll 16")

namespace chitu {

// kTileRows rows of two accumulators, with their operands, fill the registers.
#if defined(__AVX512BF16__)
constexpr int kLanes = 16, kTileRows = 14;
#elif defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 12;
#else
constexpr int kLanes = 4, kTileRows = 5;
#endif

// Panels that a thread reads at once, for a few rows: see streams.h. Where there are bfloat16 dot
// products, several gain nothing on Zen 5 and lose a seventh on Zen 4.
#if defined(__AVX2__) && !defined(__AVX512BF16__)
constexpr int kStreams = 4;
#else
constexpr int kStreams = 1;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Octets = uint8_t __attribute__((vector_size(4 * kLanes)));  // a whole vector of bytes

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // e4m3: no infinities, and 448 at most

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504088896341f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

CHITU_INLINE Floats splat(float x) { return x - Floats{}; }

CHITU_INLINE Ints lane_numbers() {
  return []<int... i>(std::integer_sequence<int, i...>) {
    return Ints{i...};
  }(std::make_integer_sequence<int, kLanes>());
}

// The first `bytes` of a vector, and zeros after them.
template <class V>
CHITU_INLINE V load_bytes(const void* from, int bytes = sizeof(V)) {
  V v;
  if (bytes >= int(sizeof v)) [[likely]] {
    std::memcpy(&v, from, sizeof v);
    return v;
  }
  V part{};
  if (bytes > 0) std::memcpy(&part, from, bytes);
  return part;
}

template <class V>
CHITU_INLINE void store_bytes(void* to, V v, int bytes = sizeof(V)) {
  if (bytes >= int(sizeof v)) [[likely]] {
    std::memcpy(to, &v, sizeof v);
  } else if (bytes > 0) {
    const V part = v;
    std::memcpy(to, &part, bytes);
  }
}

CHITU_INLINE Words widen(Halves h) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(h)));
#else
  return __builtin_convertvector(h, Words);
#endif
}

CHITU_INLINE Words widen(Bytes b) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(b)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(b))));
#else
  return __builtin_convertvector(b, Words);
#endif
}

// The Float8 in the top byte of each word. Its NaN reads as 480.
CHITU_INLINE Floats float8_value(Words w) {
  const Floats normal = Floats((w >> 4 & 0x07f00000) + (120 << 23));
  const Floats subnormal = normal + normal - 0x1p-6f;  // the lesser just where the exponent is 0
  return Floats(Words(subnormal < normal ? subnormal : normal) | (w & 0x80000000));
}

// Loads and stores convert to and from float32, and touch at most `count` elements.

CHITU_INLINE Floats load(const float* from, int count = kLanes) {
  return load_bytes<Floats>(from, 4 * count);
}

CHITU_INLINE Floats load(const BFloat16* from, int count = kLanes) {
  return Floats(widen(load_bytes<Halves>(from, 2 * count)) << 16);
}

CHITU_INLINE Floats load(const Float16* from, int count = kLanes) {
  const Halves h = load_bytes<Halves>(from, 2 * count);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(h));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(h));
#else
  const Words sign = (widen(h) & 0x8000) << 16, rest = (widen(h) & 0x7fff) << 13;
  const Words finite = Words(Floats(rest) * 0x1p112f);
  return Floats(sign | (rest >= 0x0f800000 ? rest | 0x7f800000 : finite));
#endif
}

CHITU_INLINE Floats load(const Float8* from, int count = kLanes) {
  return float8_value(widen(load_bytes<Bytes>(from, count)) << 24);
}

CHITU_INLINE void store(Float8* to, Floats v, int count = kLanes) {
  Floats size = Floats(Words(v) & 0x7fffffff);
  size = size < 448.0f ? size : splat(448);
  const Words normal = (Words(size) - (120 << 23) + 0x7ffff + (Words(size) >> 20 & 1)) >> 20;
  const Words subnormal = Words(size + 0x1p14f) & 0xf;  // the add does the rounding
  const Words bits = (Words(v) >> 24 & 0x80) | (size < 0x1p-6f ? subnormal : normal);
  store_bytes(to, __builtin_convertvector(bits, Bytes), count);
}

CHITU_INLINE void store(float* to, Floats v, int count = kLanes) { store_bytes(to, v, 4 * count); }

CHITU_INLINE void store(BFloat16* to, Floats v, int count = kLanes) {
#if defined(__AVX512BF16__)
  store_bytes(to, Halves(_mm512_cvtneps_pbh(v)), 2 * count);
#else
  const Words nearest_even = (Words(v) + 0x7fff + (Words(v) >> 16 & 1)) >> 16;
  store_bytes(to, __builtin_convertvector(v == v ? nearest_even : 0x7fc0, Halves), 2 * count);
#endif
}

template <class T>
CHITU_INLINE void store_two(T* to, Floats first, Floats second) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BFloat16>) {
    return store_bytes(to, Words(_mm512_cvtne2ps_pbh(second, first)));
  }
#endif
  store(to, first), store(to + kLanes, second);
}

CHITU_INLINE void store(Float16* to, Floats v, int count = kLanes) {
#if defined(__AVX512F__)
  const auto h = Halves(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  const auto h = Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words sign = Words(v) >> 16 & 0x8000, rest = Words(v) & 0x7fffffff;
  const Words normal = (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(rest) + 0.5f) - 0x3f000000;  // the add does the rounding
  Words bits = rest < 0x38800000 ? subnormal : normal;
  bits = rest >= 0x47800000 ? 0x7c00 : bits;
  const auto h = __builtin_convertvector(sign | (v == v ? bits : 0x7e00), Halves);
#endif
  store_bytes(to, h, 2 * count);
}

CHITU_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Lanes that hold two bfloat16 each: making them, and c plus their dot product.
#if defined(__AVX512BF16__)
constexpr bool kHasPairDot = true;
CHITU_INLINE Words make_pairs(Floats low, Floats high) {
  const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
  return Words(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(high, low))));
}
CHITU_INLINE Floats pair_dot_add(Words a, Words b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
#else
constexpr bool kHasPairDot = false;
Words make_pairs(Floats low, Floats high);
Floats pair_dot_add(Words a, Words b, Floats c);
#endif

// In each lane, c plus the dot product of four weights, which are stored plus 128, and four signed
// bytes above -128. It counts every weight kByteDotExcess too high.
#if defined(__AVX512VNNI__)
constexpr bool kHasByteDot = true;
constexpr int kByteDotExcess = 128;
CHITU_INLINE Ints byte_dot_add(Words weights, Words x, Ints c) {
  asm("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(weights), "v"(x));  // GCC copies c for the intrinsic
  return c;
}
#elif defined(__AVX512F__)
constexpr bool kHasByteDot = true;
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
#elif defined(__AVX2__)
constexpr bool kHasByteDot = true;
constexpr int kByteDotExcess = 0;
CHITU_INLINE Ints byte_dot_add(Words weights, Words x, Ints c) {
  const auto w = __m256i(weights ^ 0x80808080);
  const auto pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(__m256i(x), w));
  c += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(c));
  return c;
}
#else
constexpr bool kHasByteDot = false;
constexpr int kByteDotExcess = 0;
Ints byte_dot_add(Words weights, Words x, Ints c);
#endif

// table[i % 16] in each lane.
CHITU_INLINE Floats look_up(const float* table, Words i) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(i), load(table));
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), __m256i(i)),
                          _mm256_permutevar8x32_ps(load(table + 8), __m256i(i)), Floats(i << 28));
#else
  return Floats{table[i[0] % 16], table[i[1] % 16], table[i[2] % 16], table[i[3] % 16]};
#endif
}

// table[i] in each byte, for i below 16. Where that is no one instruction, nothing is compressed.
#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasByteLookUp = true;
#else
constexpr bool kHasByteLookUp = false;
#endif
CHITU_INLINE Octets look_up(const uint8_t* table, Octets i) {
#if defined(__AVX512F__)
  const auto repeated = _mm512_maskz_broadcast_i32x4(0xffff, load_bytes<__m128i>(table));
  return Octets(_mm512_shuffle_epi8(repeated, __m512i(i)));
#elif defined(__AVX2__)
  const auto repeated = _mm256_broadcastsi128_si256(load_bytes<__m128i>(table));
  return Octets(_mm256_shuffle_epi8(repeated, __m256i(i)));
#elif defined(__aarch64__)
  return vqtbl1q_u8(vld1q_u8(table), i);
#else
  for (int j = 0; j < 16; ++j) i[j] = table[i[j]];
  return i;
#endif
}

// Joins low and high bytes. Of every 16, the first or the second 8.
template <bool kSecond>
CHITU_INLINE Octets join_bytes(Octets low, Octets high) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    constexpr auto pick = [](int j) {
      return j % 2 * 4 * kLanes + j / 16 * 16 + kSecond * 8 + j % 16 / 2;
    };
#ifdef __clang__
    return __builtin_shufflevector(low, high, pick(i)...);
#else
    return __builtin_shuffle(low, high, Octets{pick(i)...});
#endif
  }(std::make_integer_sequence<int, 4 * kLanes>());
}

CHITU_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

// Lane i of the result is lane pick(i) of a followed by b.
template <class V, class Pick>
CHITU_INLINE V shuffle(V a, V b, Pick) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick{}(i)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick{}(i)...});
#endif
  }(std::make_integer_sequence<int, kLanes>());
}

// a[0], b[0], a[1], b[1] and so on, in two vectors.
template <class V>
CHITU_INLINE auto interleave(V a, V b) {
  struct {
    V first, second;
  } both{shuffle(a, b, [](int i) { return i % 2 * kLanes + i / 2; }),
         shuffle(a, b, [](int i) { return i % 2 * kLanes + (kLanes + i) / 2; })};
  return both;
}

template <int kDistance = kLanes / 2, class Combine>
CHITU_INLINE float reduce(Floats v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    const Floats partner = shuffle(v, v, [](int i) { return i ^ kDistance; });
    return reduce<kDistance / 2>(combine(v, partner), combine);
  }
}

CHITU_INLINE float reduce_sum(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return a + b; });
}

CHITU_INLINE float reduce_max(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return max(a, b); });
}

// Swaps the off-diagonal blocks of each size in turn.
template <int kSize = kLanes / 2>
CHITU_INLINE void transpose(Words (&rows)[kLanes]) {
  CHITU_UNROLL for (int r = 0; r < kLanes; ++r) {
    if (r & kSize) continue;
    const Words a = rows[r], b = rows[r + kSize];
    rows[r] = shuffle(a, b, [](int i) { return i & kSize ? kLanes + i - kSize : i; });
    rows[r + kSize] = shuffle(a, b, [](int i) { return i & kSize ? kLanes + i : i + kSize; });
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(rows);
}

// The coefficients start with the highest power's.
template <class... Rest>
CHITU_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats p = splat(highest);
  return ((p = multiply_add(p, x, splat(rest))), ...);
}

// 2^x for x <= 0, to a relative error of 2e-7; or if rough, 1e-4, which bfloat16 doesn't show. It
// is exactly 1 at 0, and 0 below -100, so that no subnormal number slows the arithmetic that
// follows.
template <bool kRough = false>
CHITU_INLINE Floats exp2(Floats x) {
  const Floats shifted = x + 0x1.8p23f;  // leaves round(x) in the low bits
  const Floats f = x - (shifted - 0x1.8p23f);
  const Floats p = kRough ? polynomial(f, 5.5008744e-2f, 2.4221113e-1f, 6.9328297e-1f, 1.0f)
                          : polynomial(f, 1.3264727e-3f, 9.6715129e-3f, 5.5507336e-2f,
                                       2.4022242e-1f, 6.9314698e-1f, 1.0f);
  return x < -100.0f ? Floats{} : p * Floats((Words(shifted) + 127) << 23);
}

}  // namespace chitu
