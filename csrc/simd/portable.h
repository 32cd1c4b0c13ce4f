// The primitives that an instruction set may do better. They are templates only so that its plain
// function of the same name wins overload resolution.
#pragma once

#include "simd/vectors.h"

namespace chitu {

// x in every lane, as the second factor of multiply_add, pair_dot_add or quad_dot_add.
template <class = void>
CHITU_INLINE Floats repeated(float x) {
  return splat(x);
}

template <class = void>
CHITU_INLINE Words repeated(uint32_t x) {
  return x + Words{};
}

template <class = void>
CHITU_INLINE Words widen(Halves h) {
  return __builtin_convertvector(h, Words);
}

template <class = void>
CHITU_INLINE Words widen(Bytes b) {
  return __builtin_convertvector(b, Words);
}

template <class = void>
CHITU_INLINE Bytes low_bytes(Words w) {
  return __builtin_convertvector(w, Bytes);
}

template <class = void>
CHITU_INLINE Floats from_float16(Halves h) {
  const Words sign = (widen(h) & 0x8000) << 16, rest = (widen(h) & 0x7fff) << 13;
  const Words finite = Words(Floats(rest) * 0x1p112f);
  return Floats(sign | (rest >= 0x0f800000 ? rest | 0x7f800000 : finite));
}

template <class = void>
CHITU_INLINE Halves to_float16(Floats v) {
  const Words sign = Words(v) >> 16 & 0x8000, rest = Words(v) & 0x7fffffff;
  const Words normal = (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(rest) + 0.5f) - 0x3f000000;  // the add does the rounding
  Words bits = rest < 0x38800000 ? subnormal : normal;
  bits = rest >= 0x47800000 ? 0x7c00 : bits;
  return __builtin_convertvector(sign | (v == v ? bits : 0x7e00), Halves);
}

template <class = void>
CHITU_INLINE Halves to_bfloat16(Floats v) {
  const Words nearest_even = (Words(v) + 0x7fff + (Words(v) >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : 0x7fc0, Halves);
}

template <class = void>
CHITU_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return a * b + c;
}

// table[i % 16] in each lane.
template <class = void>
CHITU_INLINE Floats look_up(const float* table, Words i) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return Floats{table[i[lane] % 16]...};
  }(std::make_integer_sequence<int, kLanes>());
}

// table[i] in each byte, for i below 16.
template <class = void>
CHITU_INLINE Octets look_up(const uint8_t* table, Octets i) {
  for (int j = 0; j < int(sizeof i); ++j) i[j] = table[i[j]];
  return i;
}

// Only with kHasPairDot. Two vectors in bfloat16, one after the other or paired in each lane; and
// c plus the dot product of each lane's pairs.
template <class = void>
Words to_bfloat16(Floats first, Floats second);
template <class = void>
Words make_pairs(Floats low, Floats high);
template <class Repeated>
Floats pair_dot_add(Words a, Repeated b, Floats c);

// Only with kHasQuadDot. In each lane, c plus the dot product of a's unsigned and b's signed bytes.
template <class Repeated>
Ints quad_dot_add(Words a, Repeated b, Ints c);

// Only with kHasByteMatrices. a has two runs of 8 unsigned bytes, and b two of signed ones. Lane
// 2 i + j is c plus the dot product of a's run i and b's run j.
template <class = void>
Ints byte_matrix_add(Words a, Words b, Ints c);

// The dot product of each two neighbouring bytes, which must fit. b's are signed, and above -128.
template <class = void>
CHITU_INLINE Shorts signed_byte_pairs(Words a, Words b) {
  return (Shorts(a << 8) >> 8) * (Shorts(b << 8) >> 8) + (Shorts(a) >> 8) * (Shorts(b) >> 8);
}

// The same, where a's are unsigned and below 128.
template <class = void>
CHITU_INLINE Shorts unsigned_byte_pairs(Words a, Words b) {
  return signed_byte_pairs(a, b);
}

template <class = void>
CHITU_INLINE Ints add_pairs(Shorts s) {
  return (Ints(Words(s) << 16) >> 16) + (Ints(s) >> 16);
}

}  // namespace chitu
