// Any number of matrix products in one parallel pass: projections, heads or experts.
#pragma once

#include <span>
#include <vector>

#include "gemm/row_block.h"

namespace chitu {

class GroupedGemm {
 public:
  // What is activated is first clamped to at most `limit`, and what that multiplies to ±`limit`.
  explicit GroupedGemm(Activation activation = Activation::none, float limit = kInfinity)
      : activation_(activation), limit_(limit) {}

  // y = x Wᵀ + bias for each matrix, side by side. With an activation it is act(the first), times
  // the second if there is one. Row r of the input is x[gather[r]], or x[r] if gather is null.
  void add(Rows x, const int* gather, int rows, std::span<const Matrix> matrices, Rows y);

  void run(Pool& pool);

 private:
  struct Input {
    RowBlock row_block;
    Rows x;
    const int* gather;
    int first_row, width;
    int first_task;  // it has one for each row tile
  };

  struct Factor {
    const Matrix* w = nullptr;
    int input = 0;
  };

  struct Output {
    Factor value, gate;
    Rows y;
    int first_task = 0;
    int task_panels = 1;  // in each of its tasks
  };

  static void pack(const Input& input, Task task);

  // As many as leave every thread a few tasks; and rather fewer, if that makes the tasks equal.
  int panels_per_task(const Output& output, int threads) const;

  void compute(const Output& output, Task task) const;

  // Applies the biases and the activation to the sums of the outputs from `first` on.
  template <Activation kActivation>
  void finish(const Output& output, int first, int rows, const float* values,
              const float* gates) const;

  Activation activation_;
  float limit_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  int tiles_ = 0, panels_ = 0;
};

}  // namespace chitu
