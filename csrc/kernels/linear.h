// y = x Wᵀ + bias. A gated matrix then gives silu(gates) * values.
#pragma once

#include "kernels/matrix.h"

namespace chitu {

constexpr int kDepthBlock = 1024;  // this much of a panel stays in cache while the strips pass
constexpr int kMaxStrips = 24;     // in one task
constexpr int kLeadBytes = 4096;   // of weights requested from memory and not yet needed

CHITU_INLINE Floats silu(Floats x) {
  const Floats decay = exp2(max(x, -x) * -kLog2E);  // e^-|x|
  return (x < 0.0f ? x * decay : x) / (1.0f + decay);
}

// Turns one row of a panel's sums into outputs.
CHITU_INLINE void finish_row(const float* sums, const Matrix& w, int panel, const float* bias,
                             float* y) {
  const int first = panel * w.panel_outputs();
  for (int i = 0; i < w.panel_outputs(); i += kLanes) {
    const int left = w.outputs - first - i;
    const auto output = [&](int column, int row) {
      return bias ? load(sums + column) + load(bias + row, left) : load(sums + column);
    };
    Floats value = output(i, first + i);
    if (w.gated) value = silu(value) * output(kPanel / 2 + i, w.outputs + first + i);
    store(y + first + i, value, left);
  }
}

// The first strip reads a block of weights and the others find it in cache, while memory should
// work all the time. So the prefetch runs at 1/passes of a strip's pace, and far enough ahead to
// reach the block's end before the first strip does.
template <class T>
Prefetch pace_prefetch(const T* block, int depth, int passes) {
  const int bytes = depth * kPanel * sizeof(T);
  return {reinterpret_cast<const char*>(block) + bytes - bytes / passes + kLeadBytes,
          ceil_div(64, passes)};
}

template <class T>
void linear_in(Step step, Rows x, const Matrix& w, const float* bias, Rows y) {
  using S = StripElement<T>;
  const Strips strips{step.rows};
  const int64_t depth = w.depth();
  S* const packed = step.pool.shared_scratch().get<S>(step.rows * depth);
  step.pool.run(strips.count, [&](Task task) {
    const int first = strips.first_row(task.index), height = strips.height(task.index);
    for (int r = 0; r < height; ++r) {
      fill_strip_row(packed + first * depth, height, r, x[first + r], x.width);
    }
  });

  // A task is one panel against a band of strips, small enough to stay in the L2 cache.
  const int in_cache = (512 << 10) / (kTileRows * depth * sizeof(S));
  const int bands = ceil_div(strips.count, std::clamp(in_cache, 8, kMaxStrips));
  const int panels = w.panels();
  step.pool.run(bands * panels, [&](Task task) {
    const int band = task.index / panels, panel = task.index % panels;
    const int begin = strips.count * band / bands, end = strips.count * (band + 1) / bands;
    const int passes = (end - begin) * (kPanel / tile_columns(strips.height(begin)));
    alignas(64) float sums[kMaxStrips][kTileRows][kPanel];
    for (int k = 0; k < depth; k += kDepthBlock) {
      const T* block = w.panel<T>(panel) + k * kPanel;
      const int length = std::min<int>(kDepthBlock, depth - k);
      const bool last = k + length == depth;
      Prefetch prefetch = pace_prefetch(block, length, passes);
      for (int s = begin; s < end; ++s) {
        const int first = strips.first_row(s), height = strips.height(s);
        const S* strip = packed + first * depth + k * height;
        if (s > begin && last && !task.followed) prefetch.step = 0;
        multiply<T>(height, {strip, block, length, sums[s - begin][0], kPanel, k > 0}, prefetch);
        if (!last) continue;
        for (int r = 0; r < height; ++r) {
          finish_row(sums[s - begin][r], w, panel, bias, y[first + r]);
        }
      }
    }
  });
}

inline void linear(Step step, Rows x, Matrix w, const float* bias, Rows y) {
  with_element(w.dtype, [&]<class T>(T) { linear_in<T>(step, x, w, bias, y); });
}

}  // namespace chitu
