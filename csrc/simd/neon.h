// Arm's NEON, with or without byte dot products, I8MM and BF16. generic.h explains the constants,
// and portable.h the functions.
//
// A product can take one factor from a lane of a register. Repeating a value in every lane would
// take as long as a product, so `repeated` leaves it in the first. GCC repeats it all the same for
// the intrinsics, so those products are assembly.
#pragma once

#include <arm_neon.h>

namespace chitu {

constexpr int kLanes = 4, kTileRows = 12, kMaxPanels = 1;
constexpr bool kHasByteLookUp = true;

}  // namespace chitu

#include "simd/vectors.h"

namespace chitu {

template <class T>
struct Lane {
  T value;
};

CHITU_INLINE Lane<float> repeated(float x) { return {x}; }

#if defined(__ARM_FEATURE_DOTPROD)  // or else no product of bytes takes a lane
CHITU_INLINE Lane<uint32_t> repeated(uint32_t x) { return {x}; }
#endif

CHITU_INLINE Words widen(Halves h) { return Words(vmovl_u16(uint16x4_t(h))); }

CHITU_INLINE Words widen(Bytes b) {
  const auto bytes = vreinterpret_u8_u32(vdup_n_u32(std::bit_cast<uint32_t>(b)));
  return widen(Halves(vget_low_u16(vmovl_u8(bytes))));
}

CHITU_INLINE Bytes low_bytes(Words w) {
  const auto bytes = vqtbl1q_u8(uint8x16_t(w), uint8x16_t(vdupq_n_u32(0x0c080400)));
  return std::bit_cast<Bytes>(Words(bytes)[0]);
}

CHITU_INLINE Floats from_float16(Halves h) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(h))));
}

CHITU_INLINE Halves to_float16(Floats v) {
  return Halves(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(v))));
}

CHITU_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

CHITU_INLINE Floats multiply_add(Floats a, Lane<float> b, Floats c) {
  asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(b.value));
  return c;
}

CHITU_INLINE Floats look_up(const float* table, Words i) {
  const Words bytes = (i & 15) * 0x04040404 + 0x03020100;
  return Floats(vqtbl4q_u8(load_bytes<uint8x16x4_t>(table), uint8x16_t(bytes)));
}

CHITU_INLINE Octets look_up(const uint8_t* table, Octets i) {
  return Octets(vqtbl1q_u8(load_bytes<uint8x16_t>(table), uint8x16_t(i)));
}

CHITU_INLINE Shorts signed_byte_pairs(Words a, Words b) {
  const auto x = int8x16_t(a), y = int8x16_t(b);
  return Shorts(vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y)));
}

CHITU_INLINE Ints add_pairs(Shorts s) { return Ints(vpaddlq_s16(int16x8_t(s))); }

#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasQuadDot = true, kQuadDotIsSigned = false, kHasByteMatrices = true;

CHITU_INLINE Ints quad_dot_add(Words a, Lane<uint32_t> b, Ints c) {
  asm("usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(c) : "w"(a), "w"(b.value));
  return c;
}

CHITU_INLINE Ints byte_matrix_add(Words a, Words b, Ints c) {
  return Ints(vusmmlaq_s32(int32x4_t(c), uint8x16_t(a), int8x16_t(b)));
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasQuadDot = true, kQuadDotIsSigned = true, kHasByteMatrices = false;

CHITU_INLINE Ints quad_dot_add(Words a, Lane<uint32_t> b, Ints c) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(c) : "w"(a), "w"(b.value));
  return c;
}
#else
constexpr bool kHasQuadDot = false, kQuadDotIsSigned = false, kHasByteMatrices = false;
#endif

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kHasPairDot = true;

CHITU_INLINE Halves to_bfloat16(Floats v) {
  return Halves(vreinterpret_u16_bf16(vcvt_bf16_f32(float32x4_t(v))));
}

CHITU_INLINE Words to_bfloat16(Floats first, Floats second) {
  const auto low = vcvtq_low_bf16_f32(float32x4_t(first));
  return Words(vreinterpretq_u32_bf16(vcvtq_high_bf16_f32(low, float32x4_t(second))));
}

CHITU_INLINE Words make_pairs(Floats low, Floats high) {
  const auto narrow = [](Floats v) {
    return vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(float32x4_t(v)));
  };
  return Words(vzip1q_u16(narrow(low), narrow(high)));
}

// It rounds to odd, unlike a multiply-add. So it takes every row tile, even of one row.
CHITU_INLINE Floats pair_dot_add(Words a, Lane<uint32_t> b, Floats c) {
  asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(c) : "w"(a), "w"(b.value));
  return c;
}
#else
constexpr bool kHasPairDot = false;
#endif

}  // namespace chitu
