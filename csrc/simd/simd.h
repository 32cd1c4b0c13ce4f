// One vector type and its operations, on the instruction set that is being built. Nothing outside
// this folder names one.
#pragma once

#ifndef CHITU_MODULE
#error "Code that is compiled once for all instruction sets must not use vectors."
#endif

#include <tuple>

#if defined(__AVX512F__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#elif defined(__aarch64__)
#include "simd/neon.h"
#else
#include "simd/generic.h"
#endif

#include "simd/portable.h"

namespace chitu {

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
  return from_float16(load_bytes<Halves>(from, 2 * count));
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
  store_bytes(to, low_bytes(bits), count);
}

CHITU_INLINE void store(float* to, Floats v, int count = kLanes) { store_bytes(to, v, 4 * count); }

CHITU_INLINE void store(BFloat16* to, Floats v, int count = kLanes) {
  store_bytes(to, to_bfloat16(v), 2 * count);
}

CHITU_INLINE void store(Float16* to, Floats v, int count = kLanes) {
  store_bytes(to, to_float16(v), 2 * count);
}

template <class T>
CHITU_INLINE void store_two(T* to, Floats first, Floats second) {
  if constexpr (kHasPairDot && std::is_same_v<T, BFloat16>) {
    store_bytes(to, to_bfloat16(first, second));
  } else {
    store(to, first), store(to + kLanes, second);
  }
}

// Byte i of the result is byte pick(i) of a followed by b.
template <class Pick>
CHITU_INLINE Octets shuffle_bytes(Octets a, Octets b, Pick) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick{}(i)...);
#else
    return __builtin_shuffle(a, b, Octets{Pick{}(i)...});
#endif
  }(std::make_integer_sequence<int, 4 * kLanes>());
}

// Joins low and high bytes. Of every 16, the first or the second 8.
template <bool kSecond>
CHITU_INLINE Octets join_bytes(Octets low, Octets high) {
  return shuffle_bytes(
      low, high, [](int j) { return j % 2 * 4 * kLanes + j / 16 * 16 + kSecond * 8 + j % 16 / 2; });
}

// The inverse: the low or the high bytes that were joined.
template <bool kHigh>
CHITU_INLINE Octets split_bytes(Octets first, Octets second) {
  return shuffle_bytes(first, second, [](int j) {
    return j % 16 / 8 * 4 * kLanes + j / 16 * 16 + j % 8 * 2 + kHigh;
  });
}

// Keeps GCC from reordering a chain of integer additions, which makes it run out of registers.
template <class V>
CHITU_INLINE V in_order(V sum) {
#ifdef __x86_64__
  asm("" : "+v"(sum));
#elif defined(__aarch64__)
  asm("" : "+w"(sum));
#endif
  return sum;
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

// Lane i is the reduction of vector i, for a fraction of what each would cost alone.
template <int kSize = kLanes / 2, class Combine>
CHITU_INLINE Floats reduce_each(Floats (&v)[kLanes], Combine combine) {
  CHITU_UNROLL for (int r = 0; r < kSize; ++r) {
    const Floats a = v[r], b = v[r + kSize];
    v[r] = combine(shuffle(a, b, [](int i) { return i & kSize ? kLanes + i - kSize : i; }),
                   shuffle(a, b, [](int i) { return i & kSize ? kLanes + i : i + kSize; }));
  }
  if constexpr (kSize > 1) return reduce_each<kSize / 2>(v, combine);
  return v[0];
}

// Transposes each block of 4 by 4, with the shuffles that every processor has as one instruction.
CHITU_INLINE void transpose_fours(Words* rows) {
  constexpr auto word = [](int i) { return i % 2 * kLanes + i / 4 * 4 + i % 4 / 2; };
  constexpr auto pair = [](int i) { return i / 2 % 2 * kLanes + i / 4 * 4 + i % 2; };
  const auto zip = []<class Pick>(Words a, Words b, Pick low) {
    return std::pair(shuffle(a, b, low), shuffle(a, b, [](int i) { return Pick{}(i) + 2; }));
  };
  const auto [a, b] = zip(rows[0], rows[1], word);
  const auto [c, d] = zip(rows[2], rows[3], word);
  std::tie(rows[0], rows[1]) = zip(a, c, pair);
  std::tie(rows[2], rows[3]) = zip(b, d, pair);
}

// Swaps the off-diagonal blocks of each size in turn.
template <int kSize = kLanes / 2>
CHITU_INLINE void transpose(Words (&rows)[kLanes]) {
  if constexpr (kSize < 4) {
    CHITU_UNROLL for (int r = 0; r < kLanes; r += 4) transpose_fours(rows + r);
  } else {
    CHITU_UNROLL for (int r = 0; r < kLanes; ++r) {
      if (r & kSize) continue;
      const Words a = rows[r], b = rows[r + kSize];
      rows[r] = shuffle(a, b, [](int i) { return i & kSize ? kLanes + i - kSize : i; });
      rows[r + kSize] = shuffle(a, b, [](int i) { return i & kSize ? kLanes + i : i + kSize; });
    }
    transpose<kSize / 2>(rows);
  }
}

}  // namespace chitu
