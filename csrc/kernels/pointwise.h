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

// The RMS norm of every head.
inline void norm(Step step, Heads x, const float* weight, float eps, Heads y) {
  step.each_row(x.count * x.width, [&](int row) {
    for (int h = 0; h < x.count; ++h) normalize(x.at(row, h), weight, x.width, eps, y.at(row, h));
  });
}

CHITU_INLINE void add_scaled(const float* x, float scale, int width, float* sum) {
  for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    store(sum + i, multiply_add(load(x + i, left), splat(scale), load(sum + i, left)), left);
  }
}

// residual += scale * x, and y is its RMS norm.
inline void add_norm(Step step, Rows x, float scale, Rows residual, const float* weight, float eps,
                     Rows y) {
  step.each_row(x.width, [&](int row) {
    add_scaled(x[row], scale, x.width, residual[row]);
    normalize(residual[row], weight, x.width, eps, y[row]);
  });
}

inline void add(Step step, Rows x, float scale, Rows sum) {
  step.each_row(x.width, [&](int row) { add_scaled(x[row], scale, x.width, sum[row]); });
}

inline void copy(Step step, Heads x, Heads y) {
  step.each_row(x.count * x.width, [&](int row) {
    for (int h = 0; h < x.count; ++h) std::copy_n(x.at(row, h), x.width, y.at(row, h));
  });
}

// Turns pairs of channels in place: (2i, 2i + 1) if interleaved, or else (i, i + width / 2).
// The table is [positions, cos and sin].
inline void rotate(Step step, Heads x, const int32_t* positions, const void* table, DType dtype,
                   bool interleaved) {
  const int half = x.width / 2;
  with_float(dtype, [&]<class T>(T) {
    step.each_row(x.count * x.width, [&](int row) {
      const T* turn = static_cast<const T*>(table) + int64_t(positions[row]) * x.width;
      for (int i = 0, left = half; left > 0; i += kLanes, left -= kLanes) {
        const Floats cos = load(turn + i, left), sin = load(turn + half + i, left);
        for (int head = 0; head < x.count; ++head) {
          if (interleaved) {
            float* pairs = x.at(row, head) + 2 * i;
            const Floats low = load(pairs, 2 * left),
                         high = load(pairs + kLanes, 2 * left - kLanes);
            const Floats a = shuffle(low, high, [](int j) { return 2 * j; });
            const Floats b = shuffle(low, high, [](int j) { return 2 * j + 1; });
            const auto [first, second] = interleave(a * cos - b * sin, b * cos + a * sin);
            store(pairs, first, 2 * left), store(pairs + kLanes, second, 2 * left - kLanes);
          } else {
            float* pair = x.at(row, head) + i;
            const Floats a = load(pair, left), b = load(pair + half, left);
            store(pair, a * cos - b * sin, left), store(pair + half, b * cos + a * sin, left);
          }
        }
      }
    });
  });
}

}  // namespace chitu
