// Kernels that go on from a slot's last few tokens: convolution, pooling and scans.

#include <vector>

#include "ops/ops.h"
#include "ops/row.h"
#include "simd/functions.h"

namespace chitu {
namespace {

// What one head has of one token.
struct Token {
  const float *q, *k, *v, *gates;
};

// One token of a linear recurrence, on a memory [depth][width] that decays and then gains
// k * strength * v. The delta rule first takes from v what the memory recalls for k.
template <bool kDelta>
struct Recurrence {
  Token token;
  int depth, width;
  float decay, strength, q_scale = 1, k_scale = 1;
  float skip = 0;  // of v, straight to the output

  // kCount vectors of columns at once, so that their sums don't wait for each other.
  template <int kCount>
  CHITU_INLINE void advance(float* memory, int column, int left, float* y) const {
    const auto [q, k, v, gates] = token;
    Floats change[kCount] = {}, out[kCount] = {};
    for (int i = 0; kDelta && i < depth; ++i) {
      CHITU_UNROLL for (int c = 0; c < kCount; ++c) {
        const Floats held = load(memory + i * width + column + c * kLanes, left);
        change[c] = multiply_add(held, splat(k[i]), change[c]);
      }
    }
    CHITU_UNROLL for (int c = 0; c < kCount; ++c) {
      const Floats value = load(v + column + c * kLanes, left);
      change[c] = (value - change[c] * (decay * k_scale)) * (strength * k_scale);
      if constexpr (!kDelta) out[c] = value * skip;
    }
    const Floats kept = splat(decay);
    for (int i = 0, rows = depth, stride = width; i < rows; ++i) {
      const Floats key = splat(k[i]), query = splat(q[i]);
      CHITU_UNROLL for (int c = 0; c < kCount; ++c) {
        float* at = memory + i * stride + column + c * kLanes;
        const Floats held = multiply_add(change[c], key, load(at, left) * kept);
        store(at, held, left), out[c] = multiply_add(held, query, out[c]);
      }
    }
    if (!y) return;
    CHITU_UNROLL for (int c = 0; c < kCount; ++c) {
      store(y + column + c * kLanes, out[c] * q_scale, left);
    }
  }

  void run(float* memory, float* y) const {
    int column = 0;
    for (; column + 4 * kLanes <= width; column += 4 * kLanes)
      advance<4>(memory, column, kLanes, y);
    for (; column < width; column += kLanes) advance<1>(memory, column, width - column, y);
  }
};

float inverse_length(const float* x, int width) {
  return 1 / std::sqrt(sum_of_squares(x, width) + 1e-6f);
}

// Takes each head's memory through its slot's rows. recurrence(head, token) gives a Recurrence.
template <class F>
void scan(Step step, HeadRows q, WithHistory k, WithHistory v, WithHistory gates,
          const int32_t* slots, const int32_t* positions, PagedCache memories, int lag, HeadRows y,
          const F& recurrence) {
  std::vector<int> firsts;
  for (int row = 0; row <= step.rows; ++row) {
    if (row == 0 || row == step.rows || slots[row] != slots[row - 1]) firsts.push_back(row);
  }
  const int size = q.width * y.width, span = memories.span;
  step.pool.run((firsts.size() - 1) * y.count, [&](Task task) {
    const int head = task.index % y.count, key_head = head / (y.count / q.count);
    const int first = firsts[task.index / y.count], rows = firsts[task.index / y.count + 1] - first;
    const int slot = slots[first], start = positions[first], end = start + rows;
    const int sure = end - std::min(lag, rows - 1);
    float* const memory = task.scratch.get<float>(size);
    int position = 0;
    if (start) {
      const float* saved = memories.entry_of<float>(slot, head, start - 1);
      std::copy_n(saved, size, memory);
      position = std::clamp(int(saved[size]), std::max(start - lag, 0), start);
    } else {
      std::fill_n(memory, size, 0.0f);
    }
    while (position < end) {
      const int row = first + std::max(position - start, 0), back = std::max(start - position, 0);
      const Token token{.q = q.at(row, key_head),
                        .k = k.before(row, back, key_head, slots, positions),
                        .v = v.before(row, back, head, slots, positions),
                        .gates = gates.before(row, back, head, slots, positions)};
      recurrence(head, token).run(memory, back ? nullptr : y.at(row, head));
      if (++position <= start || position > sure || (position < sure && position % span)) continue;
      const int last = position == sure ? end - 1 : position - 1;
      for (int page = (position - 1) / span; page <= last / span; ++page) {
        float* saved = memories.at<float>(slot, head, page, 0);
        std::fill_n(std::copy_n(memory, size, saved), y.width, float(position));
      }
    }
  });
}

}  // namespace

void causal_conv1d(Step step, WithHistory input, const int32_t* slots, const int32_t* positions,
                   Rows weights, int taps, const float* bias, Activation activation, HeadRows y) {
  with_activation(activation, [&]<Activation kActivation>() {
    step.each_row(taps * y.count * y.width, [&](int row) {
      for (int head = 0; head < y.count; ++head) {
        float* sums = y.at(row, head);
        bias ? std::copy_n(bias + head * y.width, y.width, sums) : std::fill_n(sums, y.width, 0.0f);
        for (int back = std::min(taps - 1, positions[row]); back >= 0; --back) {
          const float* x = input.before(row, back, head, slots, positions);
          const float* w = weights[taps - 1 - back] + head * y.width;
          for (int i = 0, left = y.width; left > 0; i += kLanes, left -= kLanes) {
            const Floats sum =
                multiply_add(load(x + i, left), load(w + i, left), load(sums + i, left));
            store(sums + i, back ? sum : activate<kActivation>(sum), left);
          }
        }
      }
    });
  });
}

void compress(Step step, WithHistory input, const int32_t* slots, const int32_t* positions,
              Rows offsets, int ratio, Rows y) {
  step.each_row(y.width, [&](int row) {
    if ((positions[row] + 1) % ratio) return void(std::fill_n(y[row], y.width, 0.0f));
    const int reach = std::min(offsets.width / y.width * ratio, positions[row] + 1);
    std::vector<std::pair<const float*, const float*>> inputs(reach);  // values, and offsets
    for (int back = 0; back < reach; ++back) {
      const int first = back < ratio ? offsets.width - y.width : 0;
      inputs[back] = {input.before(row, back, 0, slots, positions) + first,
                      offsets[ratio - 1 - back % ratio] + first};
    }
    for (int i = 0, left = y.width; left > 0; i += kLanes, left -= kLanes) {
      const auto gate = [&](const auto& token) {
        return load(token.first + offsets.width + i, left) + load(token.second + i, left);
      };
      Floats top = splat(-kInfinity), total{}, sum{};
      for (const auto& token : inputs) top = max(top, gate(token));
      for (const auto& token : inputs) {
        const Floats weight = exp2((gate(token) - top) * kLog2E);
        total += weight, sum = multiply_add(weight, load(token.first + i, left), sum);
      }
      store(y[row] + i, sum / total, left);
    }
  });
}

void delta_rule(Step step, HeadRows q, WithHistory k, WithHistory v, WithHistory gates,
                const float* rates, const float* biases, const int32_t* slots,
                const int32_t* positions, PagedCache memories, int lag, HeadRows y) {
  scan(step, q, k, v, gates, slots, positions, memories, lag, y, [&](int head, Token token) {
    return Recurrence<true>{
        .token = token,
        .depth = q.width,
        .width = y.width,
        .decay = std::exp(-std::exp(rates[head]) * softplus(token.gates[0] + biases[head])),
        .strength = 1 / (1 + std::exp(-token.gates[1])),
        .q_scale = inverse_length(token.q, q.width) / std::sqrt(float(q.width)),
        .k_scale = inverse_length(token.k, q.width)};
  });
}

void mamba_scan(Step step, HeadRows c, WithHistory b, WithHistory x, WithHistory dt,
                const float* rates, const float* biases, const float* skips, const int32_t* slots,
                const int32_t* positions, PagedCache memories, int lag, HeadRows y) {
  scan(step, c, b, x, dt, slots, positions, memories, lag, y, [&](int head, Token token) {
    const float time = softplus(token.gates[0] + biases[head]);
    return Recurrence<false>{.token = token,
                             .depth = c.width,
                             .width = y.width,
                             .decay = std::exp(-std::exp(rates[head]) * time),
                             .strength = time,
                             .skip = skips[head]};
  });
}

}  // namespace chitu
