// The kernels, as Python calls them. chitu/ops/reference.py says what each one computes.
//
// This header is the same for every instruction set. `slots` and `positions` have an entry for each
// row; a slot's rows are adjacent, and its positions consecutive.
#pragma once

#include <vector>

#include "formats/matrix.h"

namespace chitu {

constexpr int kRun = 16;  // entries whose keys are transposed together

// One layer of the KV cache.
struct PagedCache {
  void* data;  // [pages][heads][page_size][width], where page_size counts entries
  DType dtype;
  int64_t page_stride;
  int heads;
  int page_size;
  int width;
  const int32_t* table;  // [slots][table_stride]: the pages of each slot
  int64_t table_stride;
  int stride;       // tokens that an entry stands for
  int span;         // tokens of a page. With too few entries for them, it keeps the latest
  bool transposed;  // as in chitu/ops/transposed_keys.py. Then `entry` finds only a run's start

  template <class T>
  T* at(int slot, int head, int nth_page, int index) const {
    const int64_t page = table[slot * table_stride + nth_page];
    return static_cast<T*>(data) + page * page_stride + (head * page_size + index) * int64_t(width);
  }

  // A slot's nth entry, where all are kept.
  template <class T>
  T* entry(int slot, int head, int n) const {
    return at<T>(slot, head, n / page_size, n % page_size);
  }

  // The one that the token at this position has a part in.
  template <class T>
  T* entry_of(int slot, int head, int position) const {
    return at<T>(slot, head, position / span, position % span / stride % page_size);
  }

  // If it is transposed: an entry's value, from its run's start.
  int value_offset(int n) const { return (kRun + n % kRun) * width / 2; }

  // How many are complete with the token at this position.
  int count(int position) const { return stride == 1 ? position + 1 : (position + 1) / stride; }
};

// Which of its slot's entries a row attends to.
struct AttentionRange {
  int window;   // 0 sees everything
  bool causal;  // if not, it sees as far as its slot's last row, and a window reaches both ways
  const int32_t* indices;  // [rows][top_k], ascending; or null for all
  int top_k;
  // Unless null, it adds to scaled scores: a row for each head, by the key's position less the
  // query's. Its middle column is for 0.
  Rows bias;
};

// An input: this step's rows, and the cache of those before them.
struct WithHistory {
  HeadRows x;
  PagedCache past;

  // What the slot of `row` had so many tokens earlier.
  const float* before(int row, int back, int head, const int32_t* slots,
                      const int32_t* positions) const {
    if (back <= row && slots[row - back] == slots[row]) return x.at(row - back, head);
    return past.entry_of<float>(slots[row], head, positions[row] - back);
  }
};

enum class Scoring { softmax, sigmoid, sqrtsoftplus };

// As the Python class of this name.
struct Routing {
  int top_k;
  Scoring scoring;
  bool normalize;
  float scale;
  int groups, kept_groups;
  bool shared, balanced;

  int width() const { return top_k + shared; }  // of ids and weights
};

// How to sample one row, laid out as the NumPy records that Python passes.
struct SamplingRow {
  uint64_t key;
  float temperature, top_p, min_p;
  int32_t top_k;
};

constexpr int kGrades = 8;  // of a drafter's confidence

// One round of drafting for a few requests. chitu/ops/cpu/drafting.py says what the fields are.
struct DraftRound {
  int32_t *tokens, *positions;  // the forward pass's inputs
  Rows logits;                  // and its output
  float logit_scale, soft_cap;
  int width;                  // of the three arrays that have an entry for each draft
  const SamplingRow* params;  // [rows][width]
  int32_t *drafts, *grades;   // [rows][width]
  const int32_t* limits;      // [rows], descending
  const float* chances;       // [rows][kGrades + 1]: by grade, and then of a draft not yet made
  float* reach;               // [rows]
  float row_cost, forward_cost;
  Rows bias, counts, penalties;  // all without data, if no row has any
};

// A row that is not wanted gets its product or zeros. `wanted` may be null, for all.
void linear(Step step, Rows x, const std::vector<Matrix>& matrices, Activation activation,
            float limit, const int32_t* wanted, Rows y);

// What `linear` makes of its products. x has one, or is twice as wide as y and has two.
void activate_rows(Step step, Rows x, Activation activation, float limit, Rows y);

// Each head through a matrix of its own.
void linear_by_head(Step step, HeadRows x, const std::vector<Matrix>& matrices, HeadRows y);

// The table starts at the token `first`, and those that it lacks get zeros.
void embed(Step step, const int32_t* tokens, Matrix table, int first, float scale, Rows y);

// ids and weights are [rows, routing.width()]. A row that is not wanted gets the id -1 throughout.
// `fixed`, unless null, has the experts of every token: [vocabulary, top_k].
// `scales`, unless null, has a factor for each expert's weight.
void route(Step step, Rows logits, const float* bias, Routing routing, const int32_t* wanted,
           const int32_t* tokens, const float* fixed, const float* scales, int32_t* ids,
           Rows weights);

// y is the weighted sum of a row's experts, in the order of their ids, as far as they are here.
// `matrices` has the gate (if `gated`), up and down of `held` experts from `first_id` on, and
// perhaps then of a shared one. `inner` and `outer` are working memory, with a row for every id.
void experts(Step step, Rows x, const int32_t* topk_ids, Rows weights,
             const std::vector<Matrix>& matrices, int first_id, int held, float limit,
             Activation activation, bool gated, Rows inner, Rows outer, Rows y);

// The RMS norm of every head.
void norm(Step step, HeadRows x, const float* weight, float eps, HeadRows y);

// The same about each row's mean, with a bias.
void layer_norm(Step step, Rows x, const float* weight, const float* bias, float eps, Rows y);

// Multiplies x by the activation of its gates. A head may have one for all its channels.
void apply_gate(Step step, HeadRows x, HeadRows gates, Activation activation);

// residual += scale * x, and y is its RMS norm.
void add_norm(Step step, Rows x, float scale, Rows residual, const float* weight, float eps,
              Rows y);

void add(Step step, Rows x, float scale, Rows sum);

void copy(Step step, HeadRows x, HeadRows y);

// Turns pairs of channels in place: (2i, 2i + 1) if interleaved, or else (i, i + width / 2).
// The table is [positions, cos and sin]. A row takes the angles of `back` positions earlier.
void rope(Step step, HeadRows x, const int32_t* positions, const void* table, DType dtype,
          bool interleaved, int back, float direction);

// Multiplies each row by 1 + beta * log(1 + the whole periods before its position).
void scale_by_position(Step step, HeadRows x, const int32_t* positions, float beta, int period);

// Writes scale * each head of x into its entry, from `channel` on. Of rows with one entry, the last
// does.
void write_kv(Step step, HeadRows x, const int32_t* slots, const int32_t* positions,
              PagedCache cache, int channel, float scale);

// A key is the start of a cache entry, as wide as a query. A value is as wide as an output, from
// `value_start` on: after the key, or overlapping it if the entry is a latent.
// With a soft cap above 0, a scaled score becomes cap * tanh(score / cap).
// `lse`, unless null, gets the logarithm of each head's sum of weights.
void attend(Step step, HeadRows q, const int32_t* slots, const int32_t* positions, PagedCache cache,
            int value_start, float scale, float soft_cap, AttentionRange range, HeadRows y,
            Rows lse);

// Makes y a softmax over its own entries, those of `other`, and a sink for each head.
void merge_attention(Step step, HeadRows y, Rows lse, HeadRows other, Rows other_lse,
                     const float* sinks);

// `indices` is [rows][top_k]. A row with fewer entries lists them all, and then -1.
void indexer_topk(Step step, HeadRows q, Rows weights, const int32_t* slots,
                  const int32_t* positions, PagedCache cache, int top_k, int32_t* indices);

// y is the activation of each channel's weighted sum, and of its bias unless that is null.
// `weights` has a row for each tap, the oldest first.
void causal_conv1d(Step step, WithHistory input, const int32_t* slots, const int32_t* positions,
                   Rows weights, int taps, const float* bias, Activation activation, HeadRows y);

// A row that ends a group of `ratio` tokens gets their values, weighted by a softmax of their gates
// in each channel. Other rows get zeros. An input is [values | gates], and `offsets` adds to gates
// by place in the group. If both are twice as wide as y, the group before counts too, by its first
// halves, and this one by its second.
void compress(Step step, WithHistory input, const int32_t* slots, const int32_t* positions,
              Rows offsets, int ratio, Rows y);

// The gated delta rule. It saves a memory that stays up to `lag` tokens behind, for rejected
// drafts.
void delta_rule(Step step, HeadRows q, WithHistory k, WithHistory v, WithHistory gates,
                const float* rates, const float* biases, const int32_t* slots,
                const int32_t* positions, PagedCache memories, int lag, HeadRows y);

// Mamba-2's selective scan, which saves its memory in the same way.
void mamba_scan(Step step, HeadRows c, WithHistory b, WithHistory x, WithHistory dt,
                const float* rates, const float* biases, const float* skips, const int32_t* slots,
                const int32_t* positions, PagedCache memories, int lag, HeadRows y);

// The weights with which a row mixes its residual streams, after `rounds` of Sinkhorn balancing.
void hyper_connection(Step step, Rows logits, const float* scales, const float* offsets, float eps,
                      int rounds, HeadRows y);

// Each head of y is a weighted sum of the streams, and of `update` unless that is null.
void mix(Step step, HeadRows streams, Rows update, HeadRows weights, HeadRows y);

// A row without a finite top logit gets -1.
void sample(Step step, Rows logits, const SamplingRow* params, int32_t* tokens);

// Samples each row's draft number `depth`, and makes it the forward pass's next input. Returns how
// many rows that pass should have: none, if it is not likely to pay.
int sample_drafts(Step step, DraftRound round, int depth);

// logits = cap * tanh(logits * scale / cap), or just the product if the cap is 0.
void scale_logits(Step step, Rows logits, float scale, float cap);

// Rounds the panels [first, first + step.rows) of any matrix to 4 bits. `to` has the same shape,
// and a float16 scale and offset for each group.
void requantize(Step step, Matrix from, Matrix to, int first);

// Each thread reads its share of `bytes`, in this many runs at once.
void read_memory(Step step, const char* data, int64_t bytes, int streams);

// Every thread multiplies and adds in registers, as this build does for inputs of that type.
// It gives the number of operations.
int64_t multiply_in_registers(Pool& pool, DType operand, int steps);

}  // namespace chitu
