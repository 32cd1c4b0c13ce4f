// Kernels that work on each row by itself.

#include <span>

#include "ops/ops.h"
#include "ops/row.h"
#include "simd/functions.h"

namespace chitu {
namespace {

CHITU_INLINE void normalize(const float* x, const float* weight, int width, float eps, float* y) {
  const float scale = 1 / std::sqrt(sum_of_squares(x, width) / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    store(y + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

}  // namespace

void norm(Step step, HeadRows x, const float* weight, float eps, HeadRows y) {
  step.each_row(x.count * x.width, [&](int row) {
    for (int h = 0; h < x.count; ++h) normalize(x.at(row, h), weight, x.width, eps, y.at(row, h));
  });
}

void layer_norm(Step step, Rows x, const float* weight, const float* bias, float eps, Rows y) {
  step.each_row(x.width, [&](int row) {
    const int width = x.width;
    const float* from = x[row];
    float* to = y[row];
    Floats sums{};
    for (int i = 0; i < width; i += kLanes) sums += load(from + i, width - i);
    const float mean = reduce_sum(sums) / width;
    for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      store(to + i, load(from + i, left) - mean, left);
    }
    const float scale = 1 / std::sqrt(sum_of_squares(to, width) / width + eps);
    for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      store(to + i, load(to + i, left) * scale * load(weight + i, left) + load(bias + i, left),
            left);
    }
  });
}

void activate_rows(Step step, Rows x, Activation activation, float limit, Rows y) {
  with_activation(activation, [&]<Activation kActivation>() {
    step.each_row(x.width, [&](int row) {
      for (int i = 0, left = y.width; left > 0; i += kLanes, left -= kLanes) {
        const Floats first = load(x[row] + i, left), most = splat(limit);
        const Floats value =
            x.width > y.width ? activate<kActivation>(first, load(x[row] + y.width + i, left), most)
                              : activate<kActivation>(first, most);
        store(y[row] + i, value, left);
      }
    });
  });
}

void apply_gate(Step step, HeadRows x, HeadRows gates, Activation activation) {
  with_activation(activation, [&]<Activation kActivation>() {
    step.each_row(x.count * x.width, [&](int row) {
      for (int h = 0; h < x.count; ++h) {
        const float* own = gates.at(row, h);
        float* at = x.at(row, h);
        for (int i = 0, left = x.width; left > 0; i += kLanes, left -= kLanes) {
          const Floats gate = gates.width == 1 ? splat(*own) : load(own + i, left);
          store(at + i, load(at + i, left) * activate<kActivation>(gate), left);
        }
      }
    });
  });
}

void scale_by_position(Step step, HeadRows x, const int32_t* positions, float beta, int period) {
  step.each_row(x.count * x.width, [&](int row) {
    if (positions[row] < period) return;
    const float scale = 1 + beta * std::log(float(1 + positions[row] / period));
    for (int h = 0; h < x.count; ++h) {
      for (float& value : std::span(x.at(row, h), x.width)) value *= scale;
    }
  });
}

void add_norm(Step step, Rows x, float scale, Rows residual, const float* weight, float eps,
              Rows y) {
  step.each_row(x.width, [&](int row) {
    add_scaled(x[row], scale, x.width, residual[row]);
    normalize(residual[row], weight, x.width, eps, y[row]);
  });
}

void add(Step step, Rows x, float scale, Rows sum) {
  step.each_row(x.width, [&](int row) { add_scaled(x[row], scale, x.width, sum[row]); });
}

void copy(Step step, HeadRows x, HeadRows y) {
  step.each_row(x.count * x.width, [&](int row) {
    for (int h = 0; h < x.count; ++h) std::copy_n(x.at(row, h), x.width, y.at(row, h));
  });
}

void rope(Step step, HeadRows x, const int32_t* positions, const void* table, DType dtype,
          bool interleaved, int back, float direction) {
  const int half = x.width / 2;
  with_float(dtype, [&]<class T>(T) {
    step.each_row(x.count * x.width, [&](int row) {
      const int64_t position = std::max(positions[row] - back, 0);
      const T* turn = static_cast<const T*>(table) + position * x.width;
      for (int i = 0, left = half; left > 0; i += kLanes, left -= kLanes) {
        const Floats cos = load(turn + i, left), sin = load(turn + half + i, left) * direction;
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
