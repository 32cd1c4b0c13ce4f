// 4-bit codes with a table of 16 levels: integers, E2M1, NF4, IQ4_NL.
#pragma once

#include "formats/matrix.h"
#include "simd/simd.h"

namespace chitu {

struct Table {
  static constexpr DType kDType = DType::nibble;
  static constexpr int kBits = 4;

  float levels[16];  // a copy, which the compiler can keep in registers

  explicit Table(const Scales& scales) { std::copy_n(scales.levels, 16, levels); }

  CHITU_INLINE Floats level(Words quad, int i) const { return look_up(levels, quad >> 8 * i); }
};

}  // namespace chitu
