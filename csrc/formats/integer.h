// Integer codes.
#pragma once

#include "formats/matrix.h"
#include "simd/simd.h"

namespace chitu {

// A code's level is itself minus kBias.
template <DType kCode, int kWidth, int kBias = 0>
struct Integer {
  static constexpr DType kDType = kCode;
  static constexpr int kBits = kWidth;

  explicit Integer(const Scales&) {}

  CHITU_INLINE Floats level(Words quad, int i) const {
    return __builtin_convertvector(Ints(quad >> 8 * i & ((1u << kBits) - 1)) - kBias, Floats);
  }
};

}  // namespace chitu
