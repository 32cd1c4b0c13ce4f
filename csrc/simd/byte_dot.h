// Exact dot products of bytes, with whichever instructions there are for them.
#pragma once

#include "simd/simd.h"

namespace chitu {

// In each lane, a running sum of unsigned codes of kBits times signed bytes above -128.
template <int kBits>
class ByteDot {
 public:
  // It is taken from every code, where it must be signed, or two products must fit 16 bits.
  static constexpr int kBias = kBits == 8 && (!kHasQuadDot || kQuadDotIsSigned) ? 128 : 0;

  ByteDot() = default;
  CHITU_INLINE explicit ByteDot(int start) : settled_(start + Ints{}) {}

  // Adds four products to each lane. `step` counts these calls, and is known when compiling.
  template <class Repeated>
  CHITU_INLINE void add(Words codes, Repeated x, int step) {
    if constexpr (kHasQuadDot) {
      settled_ = quad_dot_add(kBias ? codes ^ 0x80808080 : codes, x, settled_);
    } else {
      const Shorts pairs =
          kBias ? signed_byte_pairs(codes ^ 0x80808080, x) : unsigned_byte_pairs(codes, x);
      if (step > 0 && step % kSteps == 0) settled_ = in_order(sum());
      recent_ = step % kSteps ? in_order(recent_ + pairs) : pairs;
    }
  }

  CHITU_INLINE Ints sum() const { return kHasQuadDot ? settled_ : settled_ + add_pairs(recent_); }

 private:
  static constexpr int kSteps = kBits == 8 ? 1 : 32767 / (2 * 127 * ((1 << kBits) - 1));

  Ints settled_;
  Shorts recent_{};  // the last few steps, as many as can't overflow it
};

}  // namespace chitu
