// Arm's NEON. generic.h explains the constants, and portable.h the functions.
#pragma once

#include <arm_neon.h>

namespace chitu {

constexpr int kLanes = 4, kTileRows = 12, kMaxPanels = 1;
constexpr bool kHasPairDot = false, kHasQuadDot = false, kHasByteLookUp = true;

}  // namespace chitu

#include "simd/vectors.h"

namespace chitu {

CHITU_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

CHITU_INLINE Octets look_up(const uint8_t* table, Octets i) {
  return vqtbl1q_u8(vld1q_u8(table), i);
}

}  // namespace chitu
