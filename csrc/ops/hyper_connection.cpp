// Hyper-connections: a residual of several streams, which each row mixes in its own way.

#include <cmath>

#include "ops/ops.h"
#include "ops/row.h"

namespace chitu {

void hyper_connection(Step step, Rows logits, const float* scales, const float* offsets, float eps,
                      int rounds, HeadRows y) {
  const int n = y.width - 1;
  step.each_row(rounds * n * n, [&](int row) {
    const auto logit = [&](int part, int i) {
      return scales[part] * logits[row][part * n + i] + offsets[part * n + i];
    };
    for (int i = 0; i < n; ++i) y.at(row, 0)[i] = 1 / (1 + std::exp(-logit(0, i))) + eps;
    y.at(row, 0)[n] = 0;
    if (y.count == 1) return;
    const auto share = [&](int from, int to) -> float& { return y.at(row, 1 + to)[from]; };
    const auto balance = [&](bool of_source, float extra) {
      for (int i = 0; i < n; ++i) {
        float total = extra;
        for (int j = 0; j < n; ++j) total += of_source ? share(i, j) : share(j, i);
        for (int j = 0; j < n; ++j) (of_source ? share(i, j) : share(j, i)) /= total;
      }
    };
    for (int i = 0; i < n; ++i) {
      share(n, i) = 2 / (1 + std::exp(-logit(1, i)));
      float top = -kInfinity;
      for (int j = 0; j < n; ++j) top = std::max(top, logit(2, i * n + j));
      for (int j = 0; j < n; ++j) share(i, j) = std::exp(logit(2, i * n + j) - top);
    }
    balance(true, 0);
    for (int i = 0; i < n * n; ++i) share(i / n, i % n) += eps;
    balance(false, eps);
    for (int round = 1; round < rounds; ++round) balance(true, eps), balance(false, eps);
  });
}

void mix(Step step, HeadRows streams, Rows update, HeadRows weights, HeadRows y) {
  step.each_row(streams.count * y.count * y.width, [&](int row) {
    for (int to = 0; to < y.count; ++to) {
      const float* shares = weights.at(row, to);
      std::fill_n(y.at(row, to), y.width, 0.0f);
      for (int i = 0; i < streams.count; ++i) {
        add_scaled(streams.at(row, i), shares[i], y.width, y.at(row, to));
      }
      if (update.data) add_scaled(update[row], shares[streams.count], y.width, y.at(row, to));
    }
  });
}

}  // namespace chitu
