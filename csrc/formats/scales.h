// Reads a group's scales, zeros and offsets, at either level.
#pragma once

#include "formats/bit_planes.h"

namespace chitu {

// A weight is level * scale + offset: these, for kLanes columns in one group.
struct Affine {
  Floats scale, offset;

  CHITU_INLINE Floats operator()(Floats level) const { return multiply_add(level, scale, offset); }
};

// Element `at` on, of any float type.
CHITU_INLINE Floats load_scales(const void* data, DType dtype, int64_t at) {
  if (dtype == DType::float8_e4m3fn) return load(static_cast<const Float8*>(data) + at);
  if (dtype == DType::float8_e8m0fnu) {
    const Words exponent = widen(load_bytes<Bytes>(static_cast<const uint8_t*>(data) + at));
    return exponent == 0 ? splat(0x1p-127f) : Floats(exponent << 23);
  }
  return with_float(dtype, [&]<class T>(T) { return load(static_cast<const T*>(data) + at); });
}

CHITU_INLINE Floats load_zeros(const uint8_t* zeros) {
  return __builtin_convertvector(Ints(widen(load_bytes<Bytes>(zeros))), Floats);
}

// Whether there is only one level of 16- or 32-bit scales, and perhaps zeros for each group.
inline bool is_simple(const Scales& s) {
  return s.dtype <= DType::float32 && !s.offsets && !s.super_scales && !s.zero;
}

CHITU_INLINE Affine simple_affine(const Scales& s, int group, int column) {
  const int at = group * kPanel + column;
  const Floats scale =
      with_float(s.dtype, [&]<class T>(T) { return load(static_cast<const T*>(s.data) + at); });
  return {scale, s.zeros ? -scale * load_zeros(s.zeros + at) : Floats{}};
}

[[gnu::noinline]] inline Affine general_affine(const Scales& s, int group, int column) {
  const int at = group * kPanel + column;
  const auto both_levels = [&](const void* first, int zero, const void* second) {
    Floats value;
    if (s.dtype == DType::uint8) {
      const Words packed =
          packed_integer(static_cast<const uint32_t*>(first) + column, s.bits, group);
      value = __builtin_convertvector(Ints(packed) - zero, Floats);
    } else {
      value = load_scales(first, s.dtype, at);
    }
    if (!second) return value;
    return value * load_scales(second, s.super_dtype, group / s.super_groups * kPanel + column);
  };
  const Floats scale = both_levels(s.data, s.scale_zero, s.super_scales);
  const Floats offset = -scale * (s.zeros ? load_zeros(s.zeros + at) : splat(s.zero));
  return {scale, s.offsets ? offset + both_levels(s.offsets, 0, s.super_offsets) : offset};
}

}  // namespace chitu
