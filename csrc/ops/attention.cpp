// Attention over the paged cache, for prompts and single tokens alike.
//
// A query meets each block of positions by itself, which gives a partial softmax, and its partials
// are merged in order. So the result is the same however the work is cut into steps and tasks.

#include <atomic>
#include <vector>

#include "ops/attention_plan.h"
#include "ops/kv_runs.h"
#include "ops/row.h"
#include "simd/functions.h"

namespace chitu {
namespace {

// A softmax over some positions: [width] weighted values, a vector of sums of weights, and the top
// score in every lane of another. Nothing crosses lanes until the end.
struct PartialSoftmax {
  float* data;
  int width;  // padded

  static int size(int width) { return width + 2 * kLanes; }
  float* totals() const { return data + width; }
  float* top() const { return data + width + kLanes; }
  void clear() const { std::fill_n(data, width + kLanes, 0.0f), store(top(), splat(-kInfinity)); }

  CHITU_INLINE void assign(const PartialSoftmax other) const {
    for (int i = 0, end = size(width); i < end; i += kLanes) store(data + i, load(other.data + i));
  }

  CHITU_INLINE void merge(const PartialSoftmax other) const {
    const Floats own = load(top()), rise = load(other.top()) - own, decay = exp2(-max(rise, -rise));
    const Floats mine = rise > 0.0f ? decay : splat(1), theirs = rise > 0.0f ? splat(1) : decay;
    store(top(), max(own, load(other.top())));
    for (float *to = data, *from = other.data, *end = top(); to < end;
         to += kLanes, from += kLanes) {
      store(to, multiply_add(load(to), mine, load(from) * theirs));
    }
  }
};

template <class T>
class Attention {
 public:
  Attention(HeadRows q, const PagedCache& cache, int value_start, float scale, float soft_cap,
            AttentionRange range, HeadRows y, Rows lse)
      : q_(q),
        y_(y),
        lse_(lse),
        cache_(cache),
        channels_{q.width, value_start, y.width},
        scale_(scale * kLog2E),
        cap_(soft_cap > 0 ? soft_cap / scale : 0),
        range_(range) {}

  void run(Step step, const int32_t* slots, const int32_t* positions) {
    const int size = PartialSoftmax::size(width_);
    const AttentionPlan plan(step, slots, positions, cache_, range_, group_, size * sizeof(float));
    const bool carries = plan.stages.size() > 1 || plan.partials;
    const int64_t carried = carries ? int64_t(step.rows) * q_.count : 0;
    tokens_ = plan.tokens.data(), positions_ = positions;
    carried_ = step.pool.shared_scratch().get<float>((carried + plan.partials) * size);
    stored_ = carried_ + carried * size;
    for (const Stage& stage : plan.stages) run_stage(step.pool, stage);
  }

 private:
  using P = PanelElement<T>;
  using S = PackedElement<P>;
  static constexpr bool kHasRuns = kPaired<T> && !kHasAmx;

  struct Workspace {
    S *queries, *weights;  // packed rows
    P *keys, *values;      // panels
    float *scores, *partials;
    float* merged;  // or null, if the partials are stored
    T* zeros;
  };

  bool reads_in_place(const Unit& unit) const {
    return kHasRuns && cache_.transposed && unit.tokens * group_ <= kInPlaceRows * kInPlaceTiles;
  }

  // A unit's queries are [heads of the cache][tokens][group], and no row tile spans two heads.
  RowTiles tiles(const Unit& unit) const {
    return {unit.tokens * group_, reads_in_place(unit) ? kInPlaceRows : kPackedRows<S>};
  }
  int queries(const Unit& unit) const { return unit.heads * unit.tokens * group_; }
  const Token& token(const Unit& unit, int query) const {
    return tokens_[unit.first_token + query / group_ % unit.tokens];
  }
  int head(const Unit& unit, int query) const {
    return (unit.head + query / (unit.tokens * group_)) * group_ + query % group_;
  }
  float* locate(const HeadRows& heads, const Unit& unit, int query) const {
    return heads.at(token(unit, query).row, head(unit, query));
  }

  PartialSoftmax partial(float* all, int64_t i) const {
    return {all + i * PartialSoftmax::size(width_), width_};
  }
  PartialSoftmax carried(const Unit& unit, int query) const {
    return partial(carried_, int64_t(token(unit, query).row) * q_.count + head(unit, query));
  }
  PartialSoftmax stored(const Unit& unit, int64_t query, int block) const {
    return partial(stored_,
                   unit.first_partial + query * (unit.end - unit.begin) + block - unit.begin);
  }

  // A piece merges as it goes if all before it in its unit are merged, as when one thread runs them
  // in turn. Otherwise it stores its partials, and they are merged once the stage is over.
  void run_stage(Pool& pool, const Stage& stage) const {
    std::vector<std::atomic<int>> merged_blocks(stage.units.size());
    pool.run(stage.pieces.size(), [&](Task task) {
      const Piece& piece = stage.pieces[task.index];
      const Piece* following = task.followed ? &piece + 1 : nullptr;
      const Unit& unit = stage.units[piece.unit];
      Workspace space = prepare(unit, task.scratch);
      const bool whole = piece.begin == unit.begin && piece.end == unit.end;
      std::atomic<int>& done = merged_blocks[piece.unit];
      if (!whole && unit.begin + done.load(std::memory_order_acquire) < piece.begin) {
        space.merged = nullptr;
        return attend(stage, piece, following, space);
      }
      for (int i = 0; i < queries(unit); ++i) {
        const bool resumed = piece.begin > unit.begin || token(unit, i).resumed;
        resumed ? partial(space.merged, i).assign(carried(unit, i))
                : partial(space.merged, i).clear();
      }
      attend(stage, piece, following, space);
      for (int i = 0; i < queries(unit); ++i) {
        const PartialSoftmax merged = partial(space.merged, i);
        unit.last&& piece.end == unit.end ? finish(unit, i, merged)
                                          : carried(unit, i).assign(merged);
      }
      if (!whole) done.store(piece.end - unit.begin, std::memory_order_release);
    });

    std::vector<std::pair<int, int>> unmerged;  // a unit and a query
    for (const Piece& piece : stage.pieces) {
      const Unit& unit = stage.units[piece.unit];
      if (piece.begin == unit.begin || piece.begin != unit.begin + merged_blocks[piece.unit])
        continue;
      for (int i = 0; i < queries(unit); ++i) unmerged.emplace_back(piece.unit, i);
    }
    if (unmerged.empty()) return;
    pool.run(unmerged.size(), [&](Task task) {
      const auto [u, query] = unmerged[task.index];
      merge_stored(stage.units[u], query, stage.units[u].begin + merged_blocks[u], task.scratch);
    });
  }

  // Merges a query's stored partials, from the block `begin` on.
  void merge_stored(const Unit& unit, int query, int begin, Scratch& scratch) const {
    const Token& own = token(unit, query);
    const PartialSoftmax merged = partial(scratch.get<float>(PartialSoftmax::size(width_)), 0);
    const int end = std::min(unit.end, ceil_div(own.to, kBlock));
    merged.assign(carried(unit, query));
    for (int block = std::max(begin, own.from / kBlock); block < end; ++block) {
      merged.merge(stored(unit, query, block));
    }
    unit.last ? finish(unit, query, merged) : carried(unit, query).assign(merged);
  }

  // Lays out a thread's scratch memory, and packs the unit's queries into it.
  Workspace prepare(const Unit& unit, Scratch& scratch) const {
    const int count = queries(unit), size = PartialSoftmax::size(width_);
    const int tile = kPackedRows<S> * kBlock, zeros = round_up(cache_.width, 64) + 64;
    float* next = scratch.get<float>(count * depth_ + 2 * tile + kBlock * (depth_ + width_) +
                                     (kPackedRows<S> + count) * size + zeros);
    const auto take = [&]<class E>(E*& pointer, int elements) {
      pointer = reinterpret_cast<E*>(next);
      next += elements * sizeof(E) / sizeof(float);
    };
    Workspace space;
    take(space.queries, count * depth_), take(space.weights, tile);
    take(space.keys, kBlock * depth_), take(space.values, kBlock * width_);
    take(space.scores, tile), take(space.partials, kPackedRows<S> * size);
    take(space.merged, count * size), take(space.zeros, zeros);
    std::fill_n(space.zeros, zeros, T{});

    const RowTiles own = tiles(unit);
    for (int base = 0; base < count; base += own.rows) {
      for (int s = 0; s < own.count; ++s) {
        const int first = base + own.first_row(s);
        const PackedRows<S> packed{space.queries + first * depth_, own.height(s)};
        for (int r = 0; r < packed.rows; ++r) packed.fill(r, locate(q_, unit, first + r), q_.width);
      }
    }
    return space;
  }

  // Merges or stores a partial for each query and each of the piece's blocks that it sees.
  // `following`, unless null, is the piece that this thread is likely to do next.
  void attend(const Stage& stage, const Piece& piece, const Piece* following,
              const Workspace& space) const {
    if constexpr (kHasRuns) {
      if (reads_in_place(stage.units[piece.unit])) {
        return attend_blocks(stage, piece, following, space, KVRuns{cache_});
      }
    }
    attend_blocks(stage, piece, following, space, KVBlock<T>{cache_, channels_, space.zeros});
  }

  // It takes all the unit's heads of a block before the next block, and locates each a turn early.
  template <class Entries>
  void attend_blocks(const Stage& stage, const Piece& piece, const Piece* following,
                     const Workspace& space, const Entries& empty) const {
    const Unit& unit = stage.units[piece.unit];
    Entries turns[] = {empty, empty};
    locate(turns[0], unit, piece.begin, 0);
    for (int n = 0, end = (piece.end - piece.begin) * unit.heads; n < end; ++n) {
      Entries& next = turns[(n + 1) % 2];
      if (n + 1 < end) {
        locate(next, unit, piece.begin + (n + 1) / unit.heads, (n + 1) % unit.heads);
      } else if (following) {
        locate(next, stage.units[following->unit], following->begin, 0);
      } else {
        next.locate(0, 0, 0, 0, 0);  // nothing to prefetch
      }
      const int first = n % unit.heads * unit.tokens * group_;
      attend_block(unit, piece.begin + n / unit.heads, first, space, turns[n % 2], next);
    }
  }

  // A transposed cache has no lists.
  template <class Entries>
  void locate(Entries& entries, const Unit& unit, int block, int nth_head) const {
    if constexpr (std::is_same_v<Entries, KVBlock<T>>) {
      if (const Token& first = token(unit, 0); first.listed) {
        const int32_t* list = range_.indices + int64_t(first.row) * range_.top_k;
        return entries.locate(unit.slot, unit.head + nth_head, block, list, range_.top_k);
      }
    }
    entries.locate(unit.slot, unit.head + nth_head, block, unit.from, unit.to);
  }

  // These two are for one head's queries, from `first` on. Memory stays busy if the next block's
  // prefetches are spread over all the work on this one.

  void attend_block(const Unit& unit, int block, int first, const Workspace& space,
                    const KVRuns& own, const KVRuns& next) const {
    const RowTiles rows = tiles(unit);
    for (int s = 0; s < rows.count; ++s) {
      const int height = rows.height(s);
      const auto score = [&](const S* queries, int begin, int end) {
        with_constant<kInPlaceRows>(height, [&]<int kRows>() {
          own.multiply_keys<kRows>(queries, begin, end, space.scores);
        });
      };
      const auto sum_values = [&](int begin, int end, Rows y) {
        with_constant<kInPlaceRows>(height, [&]<int kRows>() {
          own.multiply_values<kRows>(space.weights, begin, end, y, next);
        });
      };
      attend_tile(unit, block, first + rows.first_row(s), height, space, score, sum_values);
    }
  }

  void attend_block(const Unit& unit, int block, int first, const Workspace& space,
                    const KVBlock<T>& own, KVBlock<T>& next) const {
    const RowTiles rows = tiles(unit);
    const int products = std::max(rows.rows, 3);  // fewer rows are no faster
    const int while_packing = kBlockShares * kPackingCost / (kPackingCost + products);
    // Either block may be short.
    const float ratio = float(next.entries()) / round_up(std::max(own.entries(), 1), kPanel);
    // A step is a panel of keys. The softmax and each panel of values take two.
    const int steps = rows.count * (kBlock / kPanel + width_ / kPanel * 2 + 2);
    const int pace = (kBlockShares - while_packing) / steps * ratio;
    Prefetch none{reinterpret_cast<const char*>(space.keys), 0};
    own.pack(space.keys, space.values, next, while_packing * ratio);
    for (int s = 0; s < rows.count; ++s) {
      const int height = rows.height(s);
      const auto score = [&](const S* queries, int begin, int end) {
        for (int i = begin; i < end; i += kPanel) {
          const P* panel = space.keys + i * depth_;
          next.prefetch(pace);
          multiply_tile<P, 0>(height, {queries, panel, depth_, space.scores + i, kBlock, false},
                              none);
        }
        next.prefetch(2 * pace);
      };
      const auto sum_values = [&](int begin, int end, Rows y) {
        const S* weights = space.weights + begin * height;
        for (int c = 0; c < width_; c += kPanel) {
          const P* panel = space.values + c * kBlock + begin * kPanel;
          next.prefetch(2 * pace);
          multiply_tile<P, 0>(height, {weights, panel, end - begin, y.data + c, y.stride, false},
                              none);
        }
      };
      attend_tile(unit, block, first + rows.first_row(s), height, space, score, sum_values);
    }
    next.prefetch(kBlockShares);
  }

  // For the positions [begin, end) of the block, score(queries, begin, end) fills the scores, and
  // sum_values(begin, end, y) multiplies the weights by the values.
  template <class Score, class SumValues>
  void attend_tile(const Unit& unit, int block, int first, int height, const Workspace& space,
                   const Score& score, const SumValues& sum_values) const {
    int from[kPackedRows<S>], to[kPackedRows<S>];  // what each query sees of the block
    int begin = kBlock, end = 0;
    const Token* own = &token(unit, first);
    for (int r = 0, head = first % group_; r < height; ++r) {
      from[r] = std::clamp(own->from - block * kBlock, 0, kBlock);
      to[r] = std::clamp(own->to - block * kBlock, 0, kBlock);
      begin = std::min(begin, from[r]), end = std::max(end, to[r]);
      if (++head == group_) head = 0, ++own;
    }
    if (begin >= end) return;
    // Positions outside [begin, end) would only add zeros.
    begin = begin / kPanel * kPanel, end = round_up(end, kPanel);

    score(space.queries + first * depth_, begin, end);
    for (int r = 0; range_.bias.data && r < height; ++r) {
      add_bias(unit, first + r, block * kBlock + from[r], to[r] - from[r],
               space.scores + r * kBlock + from[r]);
    }
    if (cap_) cap_scores(space.scores, height, begin, end);
    weigh(space, height, from, to, begin, end);
    sum_values(begin, end, Rows{space.partials, PartialSoftmax::size(width_), width_});
    for (int r = 0; r < height; ++r) {
      if (from[r] >= to[r]) continue;
      const PartialSoftmax p = partial(space.partials, r);
      space.merged ? partial(space.merged, first + r).merge(p)
                   : stored(unit, first + r, block).assign(p);
    }
  }

  // To a query's scores for `count` keys, from the position `key` on.
  void add_bias(const Unit& unit, int query, int key, int count, float* scores) const {
    if (count <= 0) return;
    const int column = range_.bias.width / 2 + key - positions_[token(unit, query).row];
    add_scaled(range_.bias[head(unit, query)] + column, kLog2E / scale_, count, scores);
  }

  void cap_scores(float* scores, int height, int begin, int end) const {
    const float cap = cap_, inverse = 1 / cap;
    for (int r = 0; r < height; ++r, scores += kBlock) {
      for (int i = begin; i < end; i += kLanes) {
        store(scores + i, cap * tanh(load(scores + i) * inverse));
      }
    }
  }

  // Turns a row tile's scores into softmax weights, and notes each row's top score and total.
  void weigh(const Workspace& space, int height, const int* from, const int* to, int begin,
             int end) const {
    const Floats scale = splat(scale_);
    float* const scores = space.scores;
    Floats tops[kPackedRows<S>];
    for (int r = 0; r < height; ++r) {
      float* row = scores + r * kBlock;
      if (from[r] > begin || to[r] < end) {
        for (int i = begin; i < end; i += kLanes) {
          const Ints at = lane_numbers() + i;
          store(row + i, (at >= from[r]) & (at < to[r]) ? load(row + i) : splat(-kInfinity));
        }
      }
      Floats top = splat(std::numeric_limits<float>::lowest());
      for (int i = begin; i < end; i += 2 * kLanes) {
        top = max(top, max(load(row + i), load(row + i + kLanes)));
      }
      tops[r] = reduce_max(top) * scale;
    }
    for (int r = 0; r < height; ++r) {
      const PartialSoftmax p = partial(space.partials, r);
      const Floats shift = -tops[r];
      Floats totals{};
      S* weights = space.weights + begin * height + r * kChunk;
      for (int i = begin; i < end; i += kChunk, weights += height * kChunk) {
        CHITU_UNROLL for (int j = 0; j < kChunk; j += 2 * kLanes) {
          const auto weight = [&](int at) {
            const Floats x = multiply_add(load(scores + r * kBlock + i + at), scale, shift);
            return exp2<kPaired<S>>(x);
          };
          const Floats first = weight(j), second = weight(j + kLanes);
          totals += first + second;
          store_two(weights + j, first, second);
        }
      }
      store(p.totals(), totals), store(p.top(), tops[r]);
    }
  }

  void finish(const Unit& unit, int query, const PartialSoftmax& merged) const {
    float* y = locate(y_, unit, query);
    const float total = reduce_sum(load(merged.totals()));
    const float scale = total ? 1 / total : 0;  // it may have seen nothing
    if (lse_.data) {
      lse_[token(unit, query).row][head(unit, query)] = *merged.top() / kLog2E + std::log(total);
    }
    for (int i = 0; i < y_.width; i += kLanes) {
      store(y + i, load(merged.data + i) * scale, y_.width - i);
    }
  }

  const HeadRows q_, y_;
  const Rows lse_;
  const PagedCache cache_;
  const Channels channels_;
  const float scale_;  // gives scores in base 2
  const float cap_;    // of unscaled scores, or 0
  const AttentionRange range_;
  const int group_ = q_.count / cache_.heads;  // query heads per cache head
  const int depth_ = round_up(q_.width, kChunk), width_ = round_up(y_.width, kPanel);
  const Token* tokens_ = nullptr;
  const int32_t* positions_ = nullptr;
  float* carried_ = nullptr;  // [rows][heads] merged so far, from one piece or stage to the next
  float* stored_ = nullptr;   // partials that wait for their turn to be merged
};

// Writes a key into a transposed run.
template <class T>
void write_column(const float* key, int width, float scale, T* to) {
  for (int c = 0; c < width; c += kLanes) {
    T rounded[kLanes];
    store(rounded, load(key + c) * scale);
    CHITU_UNROLL for (int i = 0; i < kLanes; i += 2)
        std::copy_n(rounded + i, 2, to + (c + i) * kRun);
  }
}

}  // namespace

void write_kv(Step step, HeadRows x, const int32_t* slots, const int32_t* positions,
              PagedCache cache, int channel, float scale) {
  with_entries(cache, [&]<class T>(T) {
    step.each_row(x.count * x.width, [&](int row) {
      const int position = positions[row], period = cache.page_size * cache.stride;
      const bool overwritten = position % cache.span + period < cache.span &&
                               row + period < step.rows && slots[row + period] == slots[row];
      if (overwritten || (position + 1) % cache.stride) return;
      for (int head = 0; head < x.count; ++head) {
        T* to = cache.entry_of<T>(slots[row], head, position) + channel;
        if (kPaired<T> && cache.transposed) {
          T* run = cache.entry<T>(slots[row], head, position / kRun * kRun);
          if (channel == 0) {
            write_column(x.at(row, head), x.width, scale, run + position % kRun * 2);
            continue;
          }
          to = run + cache.value_offset(position);
        }
        for (int i = 0, left = x.width; left > 0; i += kLanes, left -= kLanes) {
          store(to + i, load(x.at(row, head) + i, left) * scale, left);
        }
      }
    });
  });
}

void attend(Step step, HeadRows q, const int32_t* slots, const int32_t* positions, PagedCache cache,
            int value_start, float scale, float soft_cap, AttentionRange range, HeadRows y,
            Rows lse) {
  with_entries(cache, [&]<class T>(T) {
    Attention<T>(q, cache, value_start, scale, soft_cap, range, y, lse).run(step, slots, positions);
  });
}

void merge_attention(Step step, HeadRows y, Rows lse, HeadRows other, Rows other_lse,
                     const float* sinks) {
  step.each_row(y.count * y.width, [&](int row) {
    for (int h = 0; h < y.count; ++h) {
      const float own = lse[row][h], theirs = other.data ? other_lse[row][h] : -kInfinity;
      const float top = std::max({own, theirs, sinks[h]});
      const float a = std::exp(own - top), b = std::exp(theirs - top);
      const float total = a + b + std::exp(sinks[h] - top);
      for (int i = 0, left = y.width; left > 0; i += kLanes, left -= kLanes) {
        Floats sum = load(y.at(row, h) + i, left) * (a / total);
        if (other.data) sum += load(other.at(row, h) + i, left) * (b / total);
        store(y.at(row, h) + i, sum, left);
      }
    }
  });
}

}  // namespace chitu
