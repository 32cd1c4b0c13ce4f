// Samples a token from each row of logits, without sorting them.

#include "ops/ops.h"
#include "simd/functions.h"

namespace chitu {
namespace {

// Uniform in (0, 1): output number `token` of the SplitMix64 generator seeded with `key`.
CHITU_INLINE double noise(uint64_t key, uint64_t token) {
  uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (int64_t((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52;
}

// The largest logit, or NaN if there is one.
float top_logit(const float* logits, int count) {
  Floats top = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    const Floats v = lane_numbers() < count - i ? load(logits + i, count - i) : top;
    top = (v > top) | (v != v) ? v : top;
  }
  return reduce(top, [](Floats a, Floats b) { return (b > a) | (b != b) ? b : a; });
}

// Tokens by their gap below the top logit. Padding has an infinite gap and no weight.
struct Candidates {
  static constexpr int kStride = 4 * kLanes;
  float *gaps, *weights;
  int32_t* tokens;  // once some are dropped
  int count;        // a multiple of kStride

  // Drops the tokens beyond `gap`, or of less than `weight`. Call it once.
  void keep(float gap, float weight) {
    int kept = 0;
    for (int i = 0; i < count; i += kLanes) {
      const Ints wanted = (load(gaps + i) <= gap) & (load(weights + i) >= weight);
      if (reduce_max(wanted ? splat(1) : Floats{}) == 0) continue;
      for (int j = 0; j < kLanes; ++j) {
        gaps[kept] = gaps[i + j], weights[kept] = weights[i + j], tokens[kept] = i + j;
        kept += wanted[j] & 1;
      }
    }
    count = round_up(kept, kStride);
    std::fill(gaps + kept, gaps + count, kInfinity);
    std::fill(weights + kept, weights + count, 0.0f);
  }

  // The number, or the weight, of the tokens within `gap`.
  template <bool kWeighted>
  float within(float gap) const {
    Floats sums[4] = {};
    for (int i = 0; i < count; i += kStride) {
      CHITU_UNROLL for (int j = 0; j < 4; ++j) {
        const int at = i + j * kLanes;
        sums[j] += load(gaps + at) <= gap ? (kWeighted ? load(weights + at) : splat(1)) : Floats{};
      }
    }
    return reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }

  // The least gap up to `widest` that holds `wanted`. Floats >= 0 are ordered as their bits are.
  template <bool kWeighted>
  float narrowest(float wanted, float widest) const {
    uint32_t low = 0, high = std::bit_cast<uint32_t>(widest);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      within<kWeighted>(std::bit_cast<float>(middle)) >= wanted ? high = middle : low = middle + 1;
    }
    return std::bit_cast<float>(high);
  }
};

struct Sampled {
  int token;
  float margin;  // by how much the runner-up's logit would have to rise, to be sampled instead
};

template <bool kMargin>
Sampled sample_row(const float* logits, int count, const SamplingRow& params, Scratch& scratch) {
  const float top = top_logit(logits, count);
  if (!std::isfinite(top)) return {-1, 0};
  if (params.temperature == 0) {
    const int best = std::find(logits, logits + count, top) - logits;
    if (!kMargin) return {best, 0};
    const float before = top_logit(logits, best);
    return {best, top - std::max(before, top_logit(logits + best + 1, count - best - 1))};
  }

  const int padded = round_up(count, Candidates::kStride);
  float* memory = scratch.get<float>(3 * padded);
  Candidates all{memory, memory + padded, reinterpret_cast<int32_t*>(memory + 2 * padded), padded};
  const float rate = std::clamp(kLog2E / params.temperature, 1e-30f, 1e30f);
  for (int i = 0; i < padded; i += kLanes) {
    const Floats gap =
        lane_numbers() < count - i ? top - load(logits + i, count - i) : splat(kInfinity);
    store(all.gaps + i, gap);
    store(all.weights + i, exp2(gap * -rate));
  }
  float gap = kInfinity;
  if (params.top_k > 0) gap = all.narrowest<false>(params.top_k, gap);
  // Tokens this light can't add up to what top_p leaves out, and most are that light.
  const float total = all.within<true>(gap), negligible = (1 - params.top_p) * total / (2 * count);
  all.keep(gap, std::max({params.min_p, negligible, std::numeric_limits<float>::min()}));
  if (params.top_p < 1) gap = all.narrowest<true>(params.top_p * total, gap);

  // Gumbel-max sampling, in its exponential form: the token with the least -log(1 - u) / weight is
  // a fair sample. That is at least u / weight, which rules out nearly all without a logarithm.
  int sampled = -1;
  double least = kInfinity, second = kInfinity;
  for (int i = 0; i < all.count && all.weights[i] > 0; ++i) {
    const double weight = all.weights[i], u = noise(params.key, all.tokens[i]);
    if (u >= (kMargin ? second : least) * weight || all.gaps[i] > gap) continue;
    const double score = -std::log1p(-u) / weight;
    second = std::min(second, std::max(score, least));
    if (score < least) least = score, sampled = all.tokens[i];
  }
  return {sampled, kMargin ? params.temperature * float(std::log(second / least)) : 0};
}

// As the sampler will edit the logits that verify the draft.
void edit_logits(const DraftRound& round, int row) {
  const float* amounts = round.penalties[row];
  const float repetition = amounts[0], presence = amounts[1], frequency = amounts[2];
  for (int i = 0, left = round.logits.width; left > 0; i += kLanes, left -= kLanes) {
    const Floats count = load(round.counts[row] + i, left);
    Floats x = load(round.logits[row] + i, left) + load(round.bias[row] + i, left);
    x = count < 0.0f ? x : (x > 0.0f ? x / repetition : x * repetition);
    store(round.logits[row] + i, count > 0.0f ? x - (presence + frequency * count) : x, left);
  }
}

// The grades end at margins of 0.2, 0.5, 0.9, 1.5, 2.3, 3.5 and 5.2.
int grade_of(float margin) {
  const float grade = 2 * std::log2(1 + 2 * margin);
  return grade < kGrades - 1 ? int(grade) : kGrades - 1;
}

}  // namespace

void sample(Step step, Rows logits, const SamplingRow* params, int32_t* tokens) {
  step.pool.run(step.rows, [&](Task task) {
    const int row = task.index;
    tokens[row] = sample_row<false>(logits[row], logits.width, params[row], task.scratch).token;
  });
}

int sample_drafts(Step step, DraftRound round, int depth) {
  step.pool.run(step.rows, [&](Task task) {
    const int row = task.index, at = row * round.width + depth;
    if (round.bias.data) edit_logits(round, row);
    const auto [token, margin] =
        sample_row<true>(round.logits[row], round.logits.width, round.params[at], task.scratch);
    if (round.counts.data && token >= 0) {
      round.counts[row][token] = std::max(round.counts[row][token], 0.0f) + 1;
    }
    round.drafts[at] = token, round.grades[at] = grade_of(margin);
    round.reach[row] *= token < 0 ? 0 : round.chances[row * (kGrades + 1) + round.grades[at]];
    round.tokens[row] = std::max(token, 0), ++round.positions[row];
  });
  int rows = 0;
  float gain = 0;  // in tokens, from one more draft for each row that has room
  for (; rows < step.rows && round.limits[rows] > depth + 1; ++rows) {
    const float chance = round.reach[rows] * round.chances[rows * (kGrades + 1) + kGrades];
    gain += std::max(chance - round.row_cost, 0.0f);
  }
  return gain > round.forward_cost || round.forward_cost + round.row_cost == 0 ? rows : 0;
}

void scale_logits(Step step, Rows logits, float scale, float cap) {
  step.each_row(logits.width, [&](int row) {
    for (int i = 0, left = logits.width; left > 0; i += kLanes, left -= kLanes) {
      const Floats x = load(logits[row] + i, left) * scale;
      store(logits[row] + i, cap ? cap * tanh(x / cap) : x, left);
    }
  });
}

}  // namespace chitu
