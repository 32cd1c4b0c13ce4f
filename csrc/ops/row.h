// Loops over one row that several ops share.
#pragma once

#include "simd/simd.h"

namespace chitu {

CHITU_INLINE float sum_of_squares(const float* x, int width) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats v = load(x + i, width - i);
    squares = multiply_add(v, v, squares);
  }
  return reduce_sum(squares);
}

CHITU_INLINE void add_scaled(const float* x, float scale, int width, float* sum) {
  for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    store(sum + i, multiply_add(load(x + i, left), splat(scale), load(sum + i, left)), left);
  }
}

}  // namespace chitu
