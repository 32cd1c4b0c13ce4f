// FP8 codes.
#pragma once

#include "formats/matrix.h"
#include "simd/simd.h"

namespace chitu {

struct E4M3 {
  static constexpr DType kDType = DType::float8_e4m3fn;
  static constexpr int kBits = 8;

  explicit E4M3(const Scales&) {}

  // Shorter than float8_value. Subnormals can slow it, but scaled weights have few.
  CHITU_INLINE Floats level(Words quad, int i) const {
    return Floats(Words(Ints(quad << (24 - 8 * i)) >> 4) & 0x87f00000) * 0x1p120f;
  }
};

}  // namespace chitu
