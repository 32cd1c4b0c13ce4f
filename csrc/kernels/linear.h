// Any number of matrix products in one parallel pass: projections, heads or experts.
#pragma once

#include <span>
#include <vector>

#include "kernels/band.h"

namespace chitu {

CHITU_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp2(max(x, -x) * -kLog2E);  // e^-|x|
  return (x < 0.0f ? decay : splat(1)) / (1.0f + decay);
}

class Products {
 public:
  // y = x Wᵀ + bias for each matrix, side by side; or, if gated, silu(the first) * the second.
  // Row r of the input is x[gather[r]], or x[r] if there is nothing to gather.
  void add(Rows x, const int* gather, int rows, std::span<const Matrix> matrices, bool gated,
           Rows y) {
    // A band of inputs should stay in the L2 cache while the panels pass.
    const int64_t in_cache =
        (512 << 10) / Band::row_bytes(matrices[0].operand(), matrices[0].depth());
    const Strips bands{rows, int(std::clamp<int64_t>(in_cache, kBandRows / 3, kBandRows))};
    for (int b = 0; b < bands.count; ++b) {
      const int first = bands.first_row(b), earlier = inputs_.size();
      // Matrices that round their inputs alike share one packing.
      const auto input_for = [&](const Matrix& w) {
        for (int i = earlier; i < int(inputs_.size()); ++i) {
          if (inputs_[i].band.operand == w.operand()) return i;
        }
        inputs_.push_back(
            {Band(w.operand(), w.depth(), bands.height(b)), x, gather, first, w.inputs, strips_});
        strips_ += inputs_.back().band.strips.count;
        return int(inputs_.size()) - 1;
      };
      int column = 0;
      for (const Matrix& w : matrices.subspan(gated)) {
        const Factor gate = gated ? Factor{&matrices[0], input_for(matrices[0])} : Factor{};
        outputs_.push_back({{&w, input_for(w)}, gate, y.from(first, column), panels_});
        column += w.outputs, panels_ += w.panels();
      }
    }
  }

  void run(Pool& pool) {
    int64_t bytes = 0;
    for (const Input& input : inputs_) bytes += size(input.band);
    char* memory = pool.shared_scratch().get<char>(bytes);
    for (Input& input : inputs_) input.band.data = memory, memory += size(input.band);
    pool.run(strips_, [&](Task task) { pack(owner(inputs_, task.index), task.index); });
    pool.run(panels_, [&](Task task) { compute(owner(outputs_, task.index), task); });
  }

 private:
  struct Input {
    Band band;
    Rows x;
    const int* gather;
    int first_row, width;
    int first_task;  // it has one for each strip
  };

  struct Factor {
    const Matrix* w = nullptr;
    int input = 0;
  };

  struct Output {
    Factor value, gate;
    Rows y;
    int first_task;  // it has one for each panel
  };

  static int64_t size(const Band& band) {
    return (band.strips.rows * Band::row_bytes(band.operand, band.depth) + 63) / 64 * 64;
  }

  template <class T>
  static const T& owner(const std::vector<T>& all, int task) {
    return std::partition_point(all.begin(), all.end(),
                                [&](const T& t) { return t.first_task <= task; })[-1];
  }

  static void pack(const Input& input, int task) {
    const int s = task - input.first_task, first = input.first_row + input.band.strips.first_row(s);
    for (int r = 0; r < input.band.strips.height(s); ++r) {
      input.band.fill(s, r, input.x[input.gather ? input.gather[first + r] : first + r],
                      input.width);
    }
  }

  void compute(const Output& output, Task task) const {
    const int panel = task.index - output.first_task, first = panel * kPanel;
    const Matrix &w = *output.value.w, *gate = output.gate.w;
    const Band& band = inputs_[output.value.input].band;
    const Rows y = output.y.from(0, first);
    const int outputs = w.outputs - first;
    const float *bias = w.bias, *gate_bias = gate ? gate->bias : nullptr;
    if (!gate && !bias && outputs >= kPanel) return multiply_band(band, w, panel, task.followed, y);

    alignas(64) float memory[2][kBandRows * kPanel];
    const Rows values{memory[0], kPanel, kPanel}, gates{memory[1], kPanel, kPanel};
    if (gate) multiply_band(inputs_[output.gate.input].band, *gate, panel, task.followed, gates);
    multiply_band(band, w, panel, task.followed, values);
    for (int r = 0, rows = band.strips.rows; r < rows; ++r) {
      CHITU_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        const auto biased = [&](const float* sums, const float* offsets) {
          return offsets ? load(sums + i) + load(offsets + first + i, outputs - i) : load(sums + i);
        };
        Floats value = biased(values[r], bias);
        if (gate) {
          const Floats g = biased(gates[r], gate_bias);
          value *= g * sigmoid(g);
        }
        store(y[r] + i, value, outputs - i);
      }
    }
  }

  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  int strips_ = 0, panels_ = 0;
};

inline void linear(Step step, Rows x, const std::vector<Matrix>& matrices, bool gated, Rows y) {
  Products products;
  products.add(x, nullptr, step.rows, matrices, gated, y);
  products.run(step.pool);
}

// Each head through a matrix of its own.
inline void linear_by_head(Step step, Heads x, const std::vector<Matrix>& matrices, Heads y) {
  Products products;
  for (int head = 0; head < x.count; ++head) {
    products.add(x[head], nullptr, step.rows, {&matrices[head], 1}, false, y[head]);
  }
  products.run(step.pool);
}

}  // namespace chitu
