// Any number of matrix products in one parallel pass: projections, heads or experts.
#pragma once

#include <span>
#include <vector>

#include "kernels/pointwise.h"
#include "kernels/streams.h"

namespace chitu {

class Products {
 public:
  // What is activated is first clamped to at most `limit`, and what that multiplies to ±`limit`.
  explicit Products(Activation activation = Activation::none, float limit = kInfinity)
      : activation_(activation), limit_(limit) {}

  // y = x Wᵀ + bias for each matrix, side by side. With an activation it is act(the first), times
  // the second if there is one. Row r of the input is x[gather[r]], or x[r] if gather is null.
  void add(Rows x, const int* gather, int rows, std::span<const Matrix> matrices, Rows y) {
    const bool gated = activation_ != Activation::none && matrices.size() == 2;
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
        outputs_.push_back({{&w, input_for(w)}, gate, y.from(first, column)});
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
    int tasks = 0;
    for (Output& output : outputs_) {
      output.first_task = tasks;
      output.streams = streams_for(output, pool.threads());
      tasks += ceil_div(output.value.w->panels(), output.streams);
    }
    pool.run(tasks, [&](Task task) { compute(owner(outputs_, task.index), task); });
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
    int first_task = 0;
    int streams = 1;  // panels in each of its tasks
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

  // As many as leave every thread a few tasks; and rather fewer, if that makes the tasks equal.
  int streams_for(const Output& output, int threads) const {
    for (const Factor& factor : {output.value, output.gate}) {
      if (factor.w && !can_stream(inputs_[factor.input].band, *factor.w)) return 1;
    }
    const int most = std::clamp(panels_ / (3 * threads), 1, kStreams);
    const int panels = output.value.w->panels();
    return most > 2 && panels % most && panels % (most - 1) == 0 ? most - 1 : most;
  }

  void compute(const Output& output, Task task) const {
    const Matrix &w = *output.value.w, *gate = output.gate.w;
    const Band& band = inputs_[output.value.input].band;
    const int panel = task.index - output.first_task, gap = ceil_div(w.panels(), output.streams);
    const bool sums_are_final = activation_ == Activation::none && !w.bias;
    if (output.streams == 1 && sums_are_final && w.outputs >= (panel + 1) * kPanel) {
      return multiply_band(band, w, panel, task.followed, output.y.from(0, panel * kPanel));
    }
    // A stream runs on into the same thread's next task.
    const Streams streams{panel, gap, ceil_div(w.panels() - panel, gap)};
    const auto multiply = [&](const Factor& factor, float* sums) {
      const Band& input = inputs_[factor.input].band;
      if (output.streams > 1) return multiply_streams(input, *factor.w, streams, sums);
      multiply_band(input, *factor.w, panel, task.followed, {sums, kPanel, kPanel});
    };
    alignas(64) float values[kBandRows * kPanel], gates[kBandRows * kPanel];
    if (gate) multiply(output.gate, gates);
    multiply(output.value, values);
    for (int stream = 0, rows = band.strips.rows; stream < streams.count; ++stream) {
      const int at = stream * rows * kPanel;
      with_activation(activation_, [&]<Activation kActivation>() {
        finish<kActivation>(output, streams.panel(stream) * kPanel, rows, values + at, gates + at);
      });
    }
  }

  // Applies the biases and the activation to the sums of the outputs from `first` on.
  template <Activation kActivation>
  void finish(const Output& output, int first, int rows, const float* values,
              const float* gates) const {
    const Floats limit = splat(limit_);
    const auto capped = [&](Floats x) { return x > limit ? limit : x; };
    const Matrix &w = *output.value.w, *gate = output.gate.w;
    const Rows y = output.y.from(0, first);
    const int outputs = w.outputs - first;
    const float *bias = w.bias, *gate_bias = gate ? gate->bias : nullptr;
    for (int r = 0; r < rows; ++r, values += kPanel, gates += kPanel) {
      CHITU_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        const auto biased = [&](const float* sums, const float* offsets) {
          return offsets ? load(sums + i) + load(offsets + first + i, outputs - i) : load(sums + i);
        };
        Floats value = biased(values, bias);
        if constexpr (kActivation != Activation::none) {
          const Floats active =
              activate<kActivation>(capped(gate ? biased(gates, gate_bias) : value));
          value = gate ? -capped(-capped(value)) * active : active;
        }
        store(y[r] + i, value, outputs - i);
      }
    }
  }

  Activation activation_;
  float limit_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  int strips_ = 0, panels_ = 0;
};

// A row that is not wanted gets its product or zeros. `wanted` may be null, for all.
inline void linear(Step step, Rows x, const std::vector<Matrix>& matrices, Activation activation,
                   float limit, const int32_t* wanted, Rows y) {
  constexpr int kGap = 32;  // fewer rows cost less to compute than the weights do to read again
  const auto is_wanted = [&](int row) { return !wanted || wanted[row]; };
  Products products(activation, limit);
  for (int first = 0, end; first < step.rows; first = end) {
    end = first + 1;
    if (!is_wanted(first)) {
      std::fill_n(y[first], y.width, 0.0f);
      continue;
    }
    for (int row = end; row < std::min(step.rows, end + kGap); ++row) {
      if (is_wanted(row)) end = row + 1;
    }
    products.add(x.from(first), nullptr, end - first, matrices, y.from(first));
  }
  products.run(step.pool);
}

// Each head through a matrix of its own.
inline void linear_by_head(Step step, Heads x, const std::vector<Matrix>& matrices, Heads y) {
  Products products;
  for (int head = 0; head < x.count; ++head) {
    products.add(x[head], nullptr, step.rows, {&matrices[head], 1}, y[head]);
  }
  products.run(step.pool);
}

}  // namespace chitu
