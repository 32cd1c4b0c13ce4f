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

void embed(Step step, const int32_t* tokens, Matrix table, int first, float scale, Rows y) {
  step.each_row(kPanel * y.width, [&](int row) {
    const int entry = tokens[row] - first, panel = entry / kPanel, column = entry % kPanel;
    if (entry < 0 || entry >= table.outputs) return void(std::fill_n(y[row], y.width, 0.0f));
    Prefetch prefetch{table.block<char>(panel, kChunk), 64};
    for (int k = 0; k < y.width; k += kChunk) {
      alignas(64) float block[kChunk][kPanel];
      unpack(table, panel, k, kChunk, block[0], prefetch);
      for (int i = 0; i < std::min(kChunk, y.width - k); ++i)
        y[row][k + i] = block[i][column] * scale;
    }
  });
}

}  // namespace chitu
