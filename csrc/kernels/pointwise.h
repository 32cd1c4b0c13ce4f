// Kernels that work on each row by itself.
#pragma once

#include <cmath>

#include "kernels/types.h"

namespace chitu {

CHITU_INLINE void normalize(const float* x, const float* weight, int width, float eps, float* y) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats v = load(x + i, width - i);
    squares = multiply_add(v, v, squares);
  }
  const float scale = 1 / std::sqrt(reduce_sum(squares) / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    store(y + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

// RMS norm of every `width` channels.
inline void norm(Step step, Rows x, const float* weight, int width, float eps, Rows y) {
  step.each_row(x.width, [&](int row) {
    for (int i = 0; i < x.width; i += width) normalize(x[row] + i, weight, width, eps, y[row] + i);
  });
}

// residual += x, and y is its RMS norm.
inline void add_norm(Step step, Rows x, Rows residual, const float* weight, float eps, Rows y) {
  step.each_row(x.width, [&](int row) {
    float* sum = residual[row];
    for (int i = 0, left = x.width; left > 0; i += kLanes, left -= kLanes) {
      store(sum + i, load(sum + i, left) + load(x[row] + i, left), left);
    }
    normalize(sum, weight, x.width, eps, y[row]);
  });
}

// Turns the pairs (i, i + width / 2) of every head, in place. Table: [positions, cos and sin].
inline void rotate(Step step, Rows x, const int32_t* positions, const void* table, DType dtype,
                   int width) {
  const int half = width / 2;
  with_element(dtype, [&]<class T>(T) {
    step.each_row(x.width, [&](int row) {
      const T* turn = static_cast<const T*>(table) + int64_t(positions[row]) * width;
      for (int i = 0, left = half; left > 0; i += kLanes, left -= kLanes) {
        const Floats cos = load(turn + i, left), sin = load(turn + half + i, left);
        for (int head = 0; head < x.width; head += width) {
          float* pair = x[row] + head + i;
          const Floats a = load(pair, left), b = load(pair + half, left);
          store(pair, a * cos - b * sin, left);
          store(pair + half, b * cos + a * sin, left);
        }
      }
    });
  });
}

}  // namespace chitu
