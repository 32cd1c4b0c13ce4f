// Multiplies a block of a transposed cache where it lies, with the bits that its panels would give.
// A few queries meet it sooner that way than it could be packed.
#pragma once

#include "ops/kv_block.h"

namespace chitu {

// The most rows of a tile, and the most tiles. Products of pairs keep up with memory at a tile's
// full height. Elsewhere packing repays itself sooner, the taller the tiles that it allows.
constexpr int kInPlaceRows = kHasPairDot && !kIsNarrow ? 12 : 4;
constexpr int kInPlaceTiles = kTileRows > 2 * kInPlaceRows ? 2 : 4;

// Memory gives a few runs side by side sooner than one after another. So they go in groups, and the
// next group's keys or values are prefetched meanwhile. Any further ahead would outgrow the L1.
constexpr int kGroupRuns = 4, kGroup = kGroupRuns * kRun;

class GroupPrefetch {
 public:
  static constexpr int kTurn = 32 * kGroupRuns;  // elements that one fetch asks for

  // For `count` elements of each run, from `first` on.
  GroupPrefetch(const BFloat16* const* runs, int first, int count)
      : first_(first), at_(first), end_(first + count) {
    std::copy_n(runs, kGroupRuns, runs_);
  }

  // It may read the runs, so its calls must ask for no more than `count` in all.
  CHITU_INLINE void fetch() {
    int64_t at = at_;
    if (kThrottles && at - kWindow >= first_) at += zero_after(runs_[kGroupRuns - 1][at - kWindow]);
    CHITU_UNROLL for (const BFloat16* run : runs_) __builtin_prefetch(run + at);
    at_ += kTurn / kGroupRuns;
  }

  CHITU_INLINE void finish() {
    while (at_ < end_) fetch();
  }

 private:
  // Products of pairs are so quick that their prefetches would come in bursts, which memory serves
  // more slowly: by up to a tenth, on Zen 5. So each waits for the line kWindow elements back.
  static constexpr bool kThrottles = kHasPairDot && !kIsNarrow;
  static constexpr int kWindow = 12 * kTurn / kGroupRuns;

  // Zero, which the compiler can't know, so an address that adds it waits for the load of x.
  CHITU_INLINE static uint64_t zero_after(BFloat16 x) {
    auto bits = uint64_t(x);
    asm("" : "+r"(bits));
    return bits >> 16;
  }

  const BFloat16* runs_[kGroupRuns];
  int64_t first_, at_, end_;
};

// Where one head's runs are, for some positions of a block.
class KVRuns {
 public:
  using S = PackedElement<BFloat16>;

  explicit KVRuns(const PagedCache& cache) : cache_(cache), width_(cache.width / 2) {}

  // Finds the positions [from, to) of the slot, as far as they are in this block. The slot may lack
  // the other runs, so the cache's first stands in for them.
  void locate(int slot, int head, int block, int from, int to) {
    const int start = block * kBlock;
    begin_ = std::max(from - start, 0), end_ = std::min(to - start, kBlock);
    std::fill_n(runs_, kBlock / kRun, static_cast<const BFloat16*>(cache_.data));
    for (int i = begin_ / kRun * kRun; i < end_; i += kRun) {
      runs_[i / kRun] = cache_.entry<BFloat16>(slot, head, start + i);
    }
  }

  // Scores are [kRows][kBlock], and these are the panels [begin, end) of them. A position that was
  // not located may get any score.
  template <int kRows>
  [[gnu::noinline]] void multiply_keys(const S* queries, int begin, int end, float* scores) const {
    for (int first = begin, stop; first < end; first = stop) {
      stop = std::min(end, round_up(first + 1, kGroup));
      GroupPrefetch ahead = stop < end ? keys_of(stop) : values_of(begin);
      for (int i = first; i < stop; i += tile_columns(kRows))
        score<kRows>(queries, i, scores, ahead);
      ahead.finish();
    }
  }

  // `weights` are packed rows, as deep as the block. Of the positions [begin, end), it reads only
  // those that were located: the others' weights are zero.
  template <int kRows>
  [[gnu::noinline]] void multiply_values(const S* weights, int begin, int end, Rows y,
                                         const KVRuns& next) const {
    begin = std::max(begin, begin_), end = std::min(end, end_);
    for (int first = begin, stop; first < end; first = stop) {
      stop = std::min(end, round_up(first + 1, kGroup));
      GroupPrefetch ahead = stop < end ? values_of(stop) : next.keys_of(next.begin_);
      for (int c = 0; c < width_; c += tile_columns(kRows)) {
        add_values<kRows>(weights, first, stop, c, first > begin, y, ahead);
      }
      ahead.finish();
    }
    // A word has an even and an odd channel, which were summed apart.
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      for (float *sums = y[r], *last = sums + width_; sums < last; sums += 2 * kLanes) {
        const auto [low, high] = interleave(load(sums), load(sums + kLanes));
        store_two(sums, low, high);
      }
    }
  }

 private:
  static constexpr int kStep = kHasPairDot ? 2 : 1;  // the depth of one product

  // These are for the group that has the position i.
  const BFloat16* const* group_of(unsigned i) const {
    return runs_ + i % kBlock / kGroup * kGroupRuns;
  }
  GroupPrefetch keys_of(int i) const { return {group_of(i), 0, kRun * width_}; }
  GroupPrefetch values_of(int i) const { return {group_of(i), kRun * width_, kRun * width_}; }

  // The next two do a tile, and prefetch as much as they read.

  template <int kRows>
  CHITU_INLINE void score(const S* queries, unsigned first, float* scores,
                          GroupPrefetch& ahead) const {
    constexpr int kColumns = tile_columns(kRows), kSteps = GroupPrefetch::kTurn / kColumns;
    Floats sums[kRows][kColumns / kLanes] = {};
    const BFloat16* keys[ceil_div(kColumns, kRun)];
    CHITU_UNROLL for (int i = 0; i < kColumns; i += kRun) {
      keys[i / kRun] = runs_[(first + i) / kRun] + first % kRun * 2;
    }
    for (int left = width_; left > 0; left -= kChunk, queries += kRows * kChunk) {
      _Pragma("GCC unroll 1") for (const S* query = queries; query < queries + kChunk;
                                   query += kSteps) {
        ahead.fetch();
        CHITU_UNROLL for (int k = 0; k < kSteps; k += kStep) {
          add_step(sums, query + k, [&](int c) {
            const auto pairs = load_bytes<Words>(keys[c / kRun] + 2 * (k / 2 * kRun + c % kRun));
            return kHasPairDot ? pairs : Words(of_pairs(pairs, k % 2));
          });
        }
        CHITU_UNROLL for (const BFloat16*& key : keys) key += kSteps * kRun;
      }
    }
    each_sum(sums, [&](Floats& sum, int r, int c) { store(scores + r * kBlock + first + c, sum); });
  }

  template <int kRows>
  CHITU_INLINE void add_values(const S* weights, unsigned first, unsigned end, int column,
                               bool resume, Rows y, GroupPrefetch& ahead) const {
    constexpr int kColumns = tile_columns(kRows), kSteps = GroupPrefetch::kTurn / kColumns;
    const int64_t stride = width_;
    Floats sums[kRows][kColumns / kLanes];
    each_sum(sums,
             [&](Floats& sum, int r, int c) { sum = resume ? load(y[r] + column + c) : Floats{}; });
    for (unsigned count; first < end; first += count) {
      const unsigned odd = first % kStep, start = first - odd;
      const BFloat16* value = runs_[start / kRun] + (kRun + start % kRun) * stride + column;
      const S* weight = weights + packed_offset(kRows, 0, start);
      // A position that was not located may hold a NaN, so `kept` clears its half of a pair.
      const auto add = [&](uint32_t kept = ~0u) __attribute__((always_inline)) {
        add_step(sums, weight, [&](int c) {
          const bool second = c / kLanes % 2;
          const BFloat16* at = value + c / (2 * kLanes) * 2 * kLanes;
          if constexpr (!kHasPairDot) return Words(of_pairs(load_bytes<Words>(at), second));
          return pair_up(load_bytes<Words>(at), load_bytes<Words>(at + stride), second) & kept;
        });
        weight += kStep, value += kStep * stride;
      };
      count = std::min(kRun - first % kRun, end - first);
      if (odd) add(0xffff0000);
      unsigned left = count - odd;
      _Pragma("GCC unroll 1") for (; left >= kSteps; left -= kSteps) {
        ahead.fetch();
        CHITU_UNROLL for (int i = 0; i < kSteps; i += kStep) add();
      }
      _Pragma("GCC unroll 1") for (; left >= kStep; left -= kStep) add();
      if (left) add(0xffff);
    }
    each_sum(sums, [&](Floats& sum, int r, int c) { store(y[r] + column + c, sum); });
  }

  // Advances every sum by a step of depth. entries(column) gives a vector of the cache: pairs where
  // they have a dot product, and otherwise floats.
  template <int kRows, int kVectors, class Entries>
  CHITU_INLINE static void add_step(Floats (&sums)[kRows][kVectors], const S* packed,
                                    const Entries& entries) {
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words own = entries(v * kLanes);
      CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
        const auto x = load_bytes<uint32_t>(packed + r * kChunk);
        if constexpr (kHasPairDot) {
          sums[r][v] = pair_dot_add(own, repeated(x), sums[r][v]);
        } else {
          sums[r][v] = multiply_add(Floats(own), repeated(std::bit_cast<float>(x)), sums[r][v]);
        }
      }
    }
  }

  const PagedCache& cache_;
  const int width_;  // of a key, and of a value
  const BFloat16* runs_[kBlock / kRun] = {};
  int begin_ = 0, end_ = 0;  // from the block's start
};

}  // namespace chitu
