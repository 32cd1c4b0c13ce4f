// Mixture of experts: choosing each token's experts, and running them.

#include <numeric>

#include "gemm/grouped_gemm.h"
#include "ops/ops.h"
#include "ops/row.h"
#include "simd/functions.h"

namespace chitu {
namespace {

constexpr int kRoundRows = 256;  // for each thread, of experts that run together

// Gives the index of the best score, and sets that to -infinity. The first wins a tie.
int take_best(float* scores, int count) {
  const int best = std::max_element(scores, scores + count) - scores;
  scores[best] = -kInfinity;
  return best;
}

void score_experts(const float* logits, int count, Scoring scoring, float* scores) {
  if (scoring == Scoring::sqrtsoftplus) {
    for (int i = 0; i < count; ++i) scores[i] = std::sqrt(softplus(logits[i]));
    return;
  }
  const bool by_sigmoid = scoring == Scoring::sigmoid;
  const float top = *std::max_element(logits, logits + count);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(logits + i, count - i);
    store(scores + i, by_sigmoid ? sigmoid(x) : exp2((x - top) * kLog2E), count - i);
  }
  if (by_sigmoid) return;
  const float total = std::accumulate(scores, scores + count, 0.0f);
  for (int i = 0; i < count; ++i) scores[i] /= total;
}

// Rules out all but the best groups, each of which counts as its two best experts.
void keep_groups(float* ranks, int count, const Routing& routing, float* totals) {
  const int size = count / routing.groups;
  for (int g = 0; g < routing.groups; ++g) {
    float first = -kInfinity, second = -kInfinity;
    for (const float rank : std::span(ranks + g * size, size)) {
      second = std::max(second, std::min(first, rank)), first = std::max(first, rank);
    }
    totals[g] = first + second;
  }
  for (int i = 0; i < routing.kept_groups; ++i) take_best(totals, routing.groups);
  for (int g = 0; g < routing.groups; ++g) {
    if (totals[g] != -kInfinity) std::fill_n(ranks + g * size, size, -kInfinity);
  }
}

}  // namespace

void route(Step step, Rows logits, const float* bias, Routing routing, const int32_t* wanted,
           const int32_t* tokens, const float* fixed, const float* scales, int32_t* ids,
           Rows weights) {
  const int count = logits.width;
  step.each_row(32 * count, [&](int row) {
    thread_local std::vector<float> memory;  // allocating takes a lock that all threads share
    int32_t* topk_ids = ids + row * routing.width();
    if (wanted && !wanted[row]) return void(std::fill_n(topk_ids, routing.width(), -1));
    memory.resize(3 * count);
    float *scores = memory.data(), *ranks = scores + count;
    score_experts(logits[row], count, routing.scoring, scores);
    for (int e = 0; e < count; ++e) ranks[e] = scores[e] + (bias ? bias[e] : 0);
    if (routing.kept_groups < routing.groups) keep_groups(ranks, count, routing, ranks + count);
    float total = 1e-20f;
    for (int i = 0; i < routing.top_k; ++i) {
      topk_ids[i] = routing.balanced ? (row * routing.top_k + i) % count
                    : fixed          ? int(fixed[tokens[row] * routing.top_k + i])
                                     : take_best(ranks, count);
      total += scores[topk_ids[i]];
    }
    for (int i = 0; i < routing.top_k; ++i) {
      weights[row][i] = scores[topk_ids[i]] / (routing.normalize ? total : 1) * routing.scale;
      if (scales) weights[row][i] *= scales[topk_ids[i]];
    }
    if (routing.shared) topk_ids[routing.top_k] = count, weights[row][routing.top_k] = 1;
  });
}

void experts(Step step, Rows x, const int32_t* topk_ids, Rows weights,
             const std::vector<Matrix>& matrices, int first_id, int held, float limit,
             Activation activation, bool gated, Rows inner, Rows outer, Rows y) {
  const size_t each = 2 + gated;  // matrices of an expert
  const int count = matrices.size() / each, width = weights.width, total = step.rows * width;
  std::vector<int> ids(total);  // among those that are here, or -1
  for (int i = 0; i < total; ++i) {
    const int id = topk_ids[i] - first_id;
    const bool shared = count > held && i % width == width - 1;
    ids[i] = shared ? (ids[i + 1 - width] < 0 ? -1 : held) : id >= 0 && id < held ? id : -1;
  }
  // A counting sort by expert: pair i of a token and an expert is that expert's place[i]. Each
  // place has a token and a share.
  std::vector<int> starts(count + 1), place(total), tokens(total);
  std::vector<float> shares(total);
  for (int i = 0; i < total; ++i) {
    if (ids[i] >= 0) place[i] = starts[ids[i]]++;
  }
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0);
  for (int i = 0; i < total; ++i) {
    if (ids[i] < 0) continue;
    const int at = starts[ids[i]] + place[i];
    tokens[at] = i / width, shares[at] = weights[i / width][i % width];
  }

  step.each_row(y.width, [&](int row) { std::fill_n(y[row], y.width, 0.0f); });
  // A few experts at a time, so that what they pass on stays in cache.
  for (int e = 0; e < count;) {
    const int begin = starts[e];
    GroupedGemm up(activation, limit), down;
    for (; e < count && starts[e] - begin < kRoundRows * step.pool.threads(); ++e) {
      const int at = starts[e] - begin, rows = starts[e + 1] - starts[e];
      if (!rows) continue;
      up.add(x, &tokens[starts[e]], rows, {&matrices[each * e], each - 1}, inner.from(at));
      down.add(inner.from(at), nullptr, rows, {&matrices[each * e + each - 1], 1}, outer.from(at));
    }
    up.run(step.pool);
    down.run(step.pool);
    const int rows = starts[e] - begin, parts = std::min(ceil_div(rows, 16), step.pool.threads());
    step.pool.run(parts, [&](Task task) {
      for (int i = 0; i < rows; ++i) {
        const int token = tokens[begin + i];
        if (token % parts == task.index) add_scaled(outer[i], shares[begin + i], y.width, y[token]);
      }
    });
  }
}

}  // namespace chitu
