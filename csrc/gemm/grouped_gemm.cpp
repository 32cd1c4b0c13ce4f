// Cuts the products into tasks, and runs them.

#include "gemm/grouped_gemm.h"

#include "simd/functions.h"

namespace chitu {
namespace {

int64_t size(const RowBlock& row_block) {
  return (row_block.tiles.rows * row_block.operand.row_bytes(row_block.depth) + 63) / 64 * 64;
}

template <class T>
const T& owner(const std::vector<T>& all, int task) {
  return std::partition_point(all.begin(), all.end(),
                              [&](const T& t) { return t.first_task <= task; })[-1];
}

}  // namespace

void GroupedGemm::add(Rows x, const int* gather, int rows, std::span<const Matrix> matrices,
                      Rows y) {
  const bool gated = activation_ != Activation::none && matrices.size() == 2;
  // A row block of inputs should stay in the L2 cache while the panels pass.
  const int64_t in_cache = (512 << 10) / operand_of(matrices[0]).row_bytes(matrices[0].depth());
  const RowTiles row_blocks{rows, int(std::clamp<int64_t>(in_cache, kBlockRows / 3, kBlockRows))};
  for (int b = 0; b < row_blocks.count; ++b) {
    const int first = row_blocks.first_row(b), earlier = inputs_.size();
    // Matrices that round and order their inputs alike share one packing.
    const auto input_for = [&](const Matrix& w) {
      for (int i = earlier; i < int(inputs_.size()); ++i) {
        if (inputs_[i].row_block.operand == operand_of(w)) return i;
      }
      inputs_.push_back({RowBlock(operand_of(w), w.depth(), row_blocks.height(b)), x, gather, first,
                         w.inputs, tiles_});
      tiles_ += inputs_.back().row_block.tiles.count;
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

void GroupedGemm::run(Pool& pool) {
  int64_t bytes = 0;
  for (const Input& input : inputs_) bytes += size(input.row_block);
  char* memory = pool.shared_scratch().get<char>(bytes);
  for (Input& input : inputs_) input.row_block.data = memory, memory += size(input.row_block);
  pool.run(tiles_, [&](Task task) { pack(owner(inputs_, task.index), task); });
  int tasks = 0;
  for (Output& output : outputs_) {
    output.first_task = tasks;
    output.task_panels = panels_per_task(output, pool.threads());
    tasks += ceil_div(output.value.w->panels(), output.task_panels);
  }
  pool.run(tasks, [&](Task task) { compute(owner(outputs_, task.index), task); });
}

void GroupedGemm::pack(const Input& input, Task task) {
  const int s = task.index - input.first_task,
            first = input.first_row + input.row_block.tiles.first_row(s);
  const auto row = [&](int r) { return input.x[input.gather ? input.gather[r] : r]; };
  const int end = input.first_row + input.row_block.tiles.rows;
  const int32_t* order = input.row_block.operand.order;
  float* const sorted = order ? task.scratch.get<float>(input.width) : nullptr;
  for (int r = 0; r < input.row_block.tiles.height(s); ++r) {
    if (input.gather && first + r + 1 < end) {  // the processor can't foresee the next row
      for (int k = 0; k < input.width; k += 16) __builtin_prefetch(row(first + r + 1) + k, 0, 2);
    }
    const float* x = row(first + r);
    if (order) std::transform(order, order + input.width, sorted, [&](int k) { return x[k]; });
    input.row_block.fill(s, r, order ? sorted : x, input.width);
  }
}

int GroupedGemm::panels_per_task(const Output& output, int threads) const {
  for (const Factor& factor : {output.value, output.gate}) {
    if (factor.w && !suits_multi_panel(inputs_[factor.input].row_block, *factor.w)) return 1;
  }
  const int most = std::clamp(panels_ / (3 * threads), 1, kMaxPanels);
  const int panels = output.value.w->panels();
  return most > 2 && panels % most && panels % (most - 1) == 0 ? most - 1 : most;
}

void GroupedGemm::compute(const Output& output, Task task) const {
  const Matrix &w = *output.value.w, *gate = output.gate.w;
  const RowBlock& row_block = inputs_[output.value.input].row_block;
  const int panel = task.index - output.first_task, gap = ceil_div(w.panels(), output.task_panels);
  const bool sums_are_final = activation_ == Activation::none && !w.bias;
  if (output.task_panels == 1 && sums_are_final && w.outputs >= (panel + 1) * kPanel) {
    return multiply_panel(row_block, w, panel, task.followed, output.y.from(0, panel * kPanel));
  }
  // Each of these runs of panels goes on into the same thread's next task.
  const MultiPanel panels{panel, gap, ceil_div(w.panels() - panel, gap)};
  const auto multiply = [&](const Factor& factor, float* sums) {
    const RowBlock& input = inputs_[factor.input].row_block;
    if (output.task_panels > 1) return multiply_panels(input, *factor.w, panels, sums);
    multiply_panel(input, *factor.w, panel, task.followed, {sums, kPanel, kPanel});
  };
  alignas(64) float values[kBlockRows * kPanel], gates[kBlockRows * kPanel];
  if (gate) multiply(output.gate, gates);
  multiply(output.value, values);
  for (int p = 0, rows = row_block.tiles.rows; p < panels.count; ++p) {
    const int at = p * rows * kPanel;
    with_activation(activation_, [&]<Activation kActivation>() {
      finish<kActivation>(output, panels.panel(p) * kPanel, rows, values + at, gates + at);
    });
  }
}

template <Activation kActivation>
void GroupedGemm::finish(const Output& output, int first, int rows, const float* values,
                         const float* gates) const {
  const Floats limit = splat(limit_);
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
        value = gate ? activate<kActivation>(biased(gates, gate_bias), value, limit)
                     : activate<kActivation>(value, limit);
      }
      store(y[r] + i, value, outputs - i);
    }
  }
}

}  // namespace chitu
