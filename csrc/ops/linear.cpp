// The ops on dense weights.

#include "gemm/grouped_gemm.h"
#include "ops/ops.h"

namespace chitu {

void linear(Step step, Rows x, const std::vector<Matrix>& matrices, Activation activation,
            float limit, const int32_t* wanted, Rows y) {
  constexpr int kGap = 32;  // fewer rows cost less to compute than the weights do to read again
  const auto is_wanted = [&](int row) { return !wanted || wanted[row]; };
  GroupedGemm gemm(activation, limit);
  for (int first = 0, end; first < step.rows; first = end) {
    end = first + 1;
    if (!is_wanted(first)) {
      std::fill_n(y[first], y.width, 0.0f);
      continue;
    }
    for (int row = end; row < std::min(step.rows, end + kGap); ++row) {
      if (is_wanted(row)) end = row + 1;
    }
    gemm.add(x.from(first), nullptr, end - first, matrices, y.from(first));
  }
  gemm.run(step.pool);
}

void linear_by_head(Step step, HeadRows x, const std::vector<Matrix>& matrices, HeadRows y) {
  GroupedGemm gemm;
  for (int head = 0; head < x.count; ++head) {
    gemm.add(x[head], nullptr, step.rows, {&matrices[head], 1}, y[head]);
  }
  gemm.run(step.pool);
}

// Neighbouring rows whose entries are in one panel, as positions are, share its unpacking.
void embed(Step step, const int32_t* tokens, Matrix table, int first, float scale, Rows y) {
  const int batch = std::clamp(step.rows / (4 * step.pool.threads()), 1, kPanel);
  const auto panel_of = [&](int row) {
    const int entry = tokens[row] - first;
    return entry < 0 || entry >= table.outputs ? -1 : entry / kPanel;
  };
  const auto look_up_rows = [&](int begin, int end, int panel) {
    Prefetch prefetch{table.block<char>(panel, kChunk), 64};
    for (int k = 0; k < y.width; k += kChunk) {
      alignas(64) float block[kChunk][kPanel];
      unpack(table, panel, k, kChunk, block[0], prefetch);
      for (int row = begin, count = std::min(kChunk, y.width - k); row < end; ++row) {
        const int column = (tokens[row] - first) % kPanel;
        for (int i = 0; i < count; ++i) y[row][k + i] = block[i][column] * scale;
      }
    }
  };
  step.pool.run(ceil_div(step.rows, batch), [&](Task task) {
    const int stop = std::min(step.rows, (task.index + 1) * batch);
    for (int row = task.index * batch, end; row < stop; row = end) {
      const int panel = panel_of(row);
      for (end = row + 1; panel >= 0 && end < stop && panel_of(end) == panel;) ++end;
      panel < 0 ? void(std::fill_n(y[row], y.width, 0.0f)) : look_up_rows(row, end, panel);
    }
  });
}

}  // namespace chitu
