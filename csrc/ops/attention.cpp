// Attention over the paged cache, for prompts and single tokens alike.
//
// A query meets each block of positions by itself, which gives a partial softmax, and its partials
// are merged in order. So the result is the same however the work is cut into steps and tasks.

#include <vector>

#include "ops/kv_block.h"
#include "simd/functions.h"

namespace chitu {
namespace {

constexpr int kUnitQueries = 192;  // at most this many queries share the packing of a block

// A softmax over some positions: [width] weighted values, a vector of sums of weights, and the top
// score in every lane of another. Nothing crosses lanes until the end.
struct PartialSoftmax {
  float* data;
  int width;  // padded

  static int size(int width) { return width + 2 * kLanes; }
  float* totals() const { return data + width; }
  float* top() const { return data + width + kLanes; }
  void clear() const { std::fill_n(data, width + kLanes, 0.0f), store(top(), splat(-kInfinity)); }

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
        causal_(range.causal),
        window_(range.window),
        indices_(range.indices),
        top_k_(range.indices ? range.top_k : std::numeric_limits<int>::max()) {}

  void run(Step step, const int32_t* slots, const int32_t* positions) const {
    const std::vector<Unit> units = cut_into_units(step.rows, slots, positions);
    const int threads = step.pool.threads();
    const bool few = threads > 1 && int(units.size()) < 4 * threads && step.rows <= 8;
    if (few && units[0].end_block() - first_block(units[0]) > 2) {
      return run_by_blocks(step.pool, units);
    }
    step.pool.run(units.size(), [&](Task task) {
      const Unit& unit = units[task.index];
      const Workspace space = prepare(unit, task.scratch);
      for (int i = 0; i < queries(unit); ++i) partial(space.merged, i).clear();
      attend(
          unit, units[task.index + task.followed], first_block(unit), unit.end_block(), space,
          [&](int query, int, const PartialSoftmax& p) { partial(space.merged, query).merge(p); });
      for (int i = 0; i < queries(unit); ++i) finish(unit, i, partial(space.merged, i));
    });
  }

 private:
  using P = PanelElement<T>;
  using S = PackedElement<P>;

  // Consecutive tokens of one slot, with all the query heads of one cache head.
  struct Unit {
    int row, tokens, slot, position, head;
    int last;     // the position of its slot's last row
    int end = 0;  // entries that its last token sees

    int end_block() const { return ceil_div(end, kBlock); }
  };

  struct Workspace {
    S *queries, *weights;  // packed rows
    P *keys, *values;      // panels
    float *scores, *partials, *merged;
    T* zeros;
  };

  int queries(const Unit& unit) const { return unit.tokens * group_; }
  int first_seen(int position) const {
    return window_ ? std::max(cache_.count(position) - window_, 0) : 0;
  }
  int end_seen(const Unit& unit, int position) const {
    const int end = std::min(candidates(unit, position), top_k_);
    return causal_ || !window_ ? end : std::min(end, cache_.count(position) - 1 + window_);
  }
  int candidates(const Unit& unit, int position) const {
    return cache_.count(causal_ ? position : unit.last);
  }
  bool has_own_list(const Unit& unit, int position) const {
    return candidates(unit, position) > top_k_;
  }
  int first_block(const Unit& unit) const { return first_seen(unit.position) / kBlock; }
  PartialSoftmax partial(float* all, int64_t i) const {
    return {all + i * PartialSoftmax::size(width_), width_};
  }

  float* locate(const HeadRows& heads, const Unit& unit, int query) const {
    return heads.at(unit.row + query / group_, unit.head * group_ + query % group_);
  }

  std::vector<Unit> cut_into_units(int rows, const int32_t* slots, const int32_t* positions) const {
    std::vector<Unit> units;
    const int most = std::max(kUnitQueries / group_, 1);
    for (int head = 0; head < cache_.heads; ++head) {
      for (int row = 0, end = 0, slot_end = 0; row < rows; row = end) {
        while (slot_end < rows && slots[slot_end] == slots[row]) ++slot_end;
        Unit unit{row, 0, slots[row], positions[row], head, positions[slot_end - 1]};
        const int stop = std::min(slot_end, row + most);
        do ++end;
        while (end < stop && !has_own_list(unit, positions[end]));
        unit.tokens = end - row, unit.end = end_seen(unit, positions[end - 1]);
        units.push_back(unit);
      }
    }
    return units;
  }

  // Too few units to keep the threads busy: they share out the blocks, and the merge comes after.
  void run_by_blocks(Pool& pool, const std::vector<Unit>& units) const {
    int blocks = 0, most = 0;
    for (const Unit& unit : units) {
      blocks = std::max(blocks, unit.end_block() - first_block(unit));
      most = std::max(most, queries(unit));
    }
    const int64_t count = int64_t(units.size()) * most * blocks;
    float* const all = pool.shared_scratch().get<float>(count * PartialSoftmax::size(width_));
    const auto partial_of = [&](int64_t u, int query, int block) {
      return partial(all, (u * most + query) * blocks + block - first_block(units[u]));
    };
    const int pieces = std::min(blocks, std::max(pool.threads(), blocks / 8));
    pool.run(units.size() * pieces, [&](Task task) {
      const int u = task.index / pieces, piece = task.index % pieces;
      const int first = first_block(units[u]), span = units[u].end_block() - first;
      attend(units[u], units[(task.index + task.followed) / pieces], first + span * piece / pieces,
             first + span * (piece + 1) / pieces, prepare(units[u], task.scratch),
             [&](int query, int block, const PartialSoftmax& p) {
               std::copy_n(p.data, PartialSoftmax::size(width_), partial_of(u, query, block).data);
             });
    });
    pool.run(units.size(), [&](Task task) {
      const Unit& unit = units[task.index];
      const PartialSoftmax merged =
          partial(task.scratch.get<float>(PartialSoftmax::size(width_)), 0);
      for (int query = 0; query < queries(unit); ++query) {
        const int position = unit.position + query / group_;
        merged.clear();
        const int end = ceil_div(end_seen(unit, position), kBlock);
        for (int block = first_seen(position) / kBlock; block < end; ++block) {
          merged.merge(partial_of(task.index, query, block));
        }
        finish(unit, query, merged);
      }
    });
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

    const RowTiles tiles{count, kPackedRows<S>};
    for (int s = 0; s < tiles.count; ++s) {
      const int first = tiles.first_row(s), height = tiles.height(s);
      for (int r = 0; r < height; ++r) {
        PackedRows<S>{space.queries + first * depth_, height}.fill(r, locate(q_, unit, first + r),
                                                                   q_.width);
      }
    }
    return space;
  }

  // Calls emit(query, block, partial) for each query and each of these blocks that it sees.
  // `following` is the unit that this thread is likely to do next.
  template <class Emit>
  void attend(const Unit& unit, const Unit& following, int begin, int end, const Workspace& space,
              const Emit& emit) const {
    const RowTiles tiles{queries(unit), kPackedRows<S>};
    KVBlock<T> blocks[] = {{cache_, channels_, space.zeros}, {cache_, channels_, space.zeros}};
    const auto locate = [&](KVBlock<T>& into, const Unit& of, int block) {
      if (has_own_list(of, of.position)) {
        into.locate(of.slot, of.head, block, indices_ + int64_t(of.row) * top_k_, top_k_);
      } else {
        into.locate(of.slot, of.head, block, first_seen(of.position), of.end);
      }
    };
    locate(blocks[begin % 2], unit, begin);
    for (int block = begin; block < end; ++block) {
      KVBlock<T>& next = blocks[(block + 1) % 2];
      const bool more = block + 1 < unit.end_block();
      more ? locate(next, unit, block + 1) : locate(next, following, first_block(following));
      blocks[block % 2].pack(space.keys, space.values, next);
      for (int s = 0; s < tiles.count; ++s) {
        attend_tile(unit, block, tiles.first_row(s), tiles.height(s), space, next, emit);
      }
      next.prefetch(kBlock);
    }
  }

  template <class Emit>
  void attend_tile(const Unit& unit, int block, int first, int height, const Workspace& space,
                   KVBlock<T>& next, const Emit& emit) const {
    int from[kPackedRows<S>], to[kPackedRows<S>];  // what each query sees of the block
    for (int r = 0; r < height; ++r) {
      const int position = unit.position + (first + r) / group_;
      from[r] = std::clamp(first_seen(position) - block * kBlock, 0, kBlock);
      to[r] = std::clamp(end_seen(unit, position) - block * kBlock, 0, kBlock);
    }
    // Positions outside [begin, end) would only add zeros.
    const int begin = from[0] / kPanel * kPanel, end = round_up(to[height - 1], kPanel);
    if (from[0] >= to[height - 1]) return;

    Prefetch none{reinterpret_cast<const char*>(space.keys), 0};
    for (int i = begin; i < end; i += kPanel) {
      const S* packed = space.queries + first * depth_;
      const P* panel = space.keys + i * depth_;
      next.prefetch(kBlock / 32);
      multiply_tile<P, 0>(height, {packed, panel, depth_, space.scores + i, kBlock, false}, none);
    }
    if (cap_) cap_scores(space.scores, height, begin, end);
    weigh(space, height, from, to, begin, end);
    for (int c = 0; c < width_; c += kPanel) {
      const S* packed = space.weights + begin * height;
      const P* panel = space.values + c * kBlock + begin * kPanel;
      const int stride = PartialSoftmax::size(width_);
      next.prefetch(kBlock / 16);
      multiply_tile<P, 0>(height, {packed, panel, end - begin, space.partials + c, stride, false},
                          none);
    }
    for (int r = 0; r < height; ++r) {
      if (from[r] < to[r]) emit(first + r, block, partial(space.partials, r));
    }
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
      lse_[unit.row + query / group_][unit.head * group_ + query % group_] =
          *merged.top() / kLog2E + std::log(total);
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
  const bool causal_;
  const int window_;
  const int32_t* const indices_;
  const int top_k_;
  const int group_ = q_.count / cache_.heads;  // query heads per cache head
  const int depth_ = round_up(q_.width, kChunk), width_ = round_up(y_.width, kPanel);
};

}  // namespace

void write_kv(Step step, HeadRows x, const int32_t* slots, const int32_t* positions,
              PagedCache cache, int channel) {
  with_entries(cache, [&]<class T>(T) {
    step.each_row(x.count * x.width, [&](int row) {
      const int position = positions[row], period = cache.page_size * cache.stride;
      const bool overwritten = position % cache.span + period < cache.span &&
                               row + period < step.rows && slots[row + period] == slots[row];
      if (overwritten || (position + 1) % cache.stride) return;
      for (int head = 0; head < x.count; ++head) {
        T* to = cache.entry_of<T>(slots[row], head, position) + channel;
        for (int i = 0, left = x.width; left > 0; i += kLanes, left -= kLanes) {
          store(to + i, load(x.at(row, head) + i, left), left);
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
