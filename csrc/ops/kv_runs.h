// Multiplies a block of a bfloat16 cache where it lies, with the bits that its panels would give.
// Without dot products of pairs, a few queries meet it sooner that way than it could be packed.
#pragma once

#include "ops/kv_block.h"

namespace chitu {

constexpr int kRun = 16;                            // entries that must lie together in a page
constexpr int kInPlaceRows = 4, kInPlaceTiles = 2;  // at most

// Asks for some runs side by side, which brings them sooner than one after another.
struct RunPrefetch {
  static constexpr int kTurnBytes = 256;

  const BFloat16 *const *first, *const *end;
  int64_t bytes, step;  // of a run: in all, and further on in each turn
  const BFloat16* const* run = first;
  int64_t at = 0;

  // A core drops requests while it has too many, so this one asks for the next turn's lines too.
  CHITU_INLINE void fetch() {
    if (at >= bytes) return;
    const char* line = reinterpret_cast<const char*>(*run) + at;
    CHITU_UNROLL for (int i = 0; i < kTurnBytes; i += 64) {
      __builtin_prefetch(line + kTurnBytes + i, 0, 2), __builtin_prefetch(line + i);
    }
    if (++run == end) run = first, at += step;
  }

  void finish() {
    for (step = kTurnBytes; at < bytes;) fetch();
  }
};

// Where one head's runs are, for some positions of a block.
class KVRuns {
 public:
  static bool suits(const PagedCache& cache, Channels channels) {
    return cache.page_size % kRun == 0 && channels.key_width % kChunk == 0 &&
           channels.value_width % kPanel == 0;
  }

  KVRuns(const PagedCache& cache, Channels channels) : cache_(cache), channels_(channels) {}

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

  // It ends with the last of so many row tiles, if each fetches once for every kTurnBytes it reads.
  RunPrefetch prefetch(int tiles) const {
    if (begin_ >= end_) return {};
    const int64_t bytes = kRun * cache_.width * sizeof(BFloat16);
    return {runs_ + begin_ / kRun, runs_ + ceil_div(end_, kRun), bytes,
            RunPrefetch::kTurnBytes / tiles};
  }

  // Scores are [kRows][kBlock], and these are the panels [begin, end) of them. A position that was
  // not located may get any score.
  template <int kRows>
  void multiply_keys(const float* queries, int begin, int end, float* scores,
                     RunPrefetch& prefetch) const {
    constexpr int kColumns = tile_columns(kRows), kVectors = kColumns / kLanes;
    const int64_t stride = cache_.width;
    RunPrefetch ahead = prefetch;
    for (int first = begin; first < end; first += kColumns) {
      Floats sums[kRows][kVectors] = {};
      const BFloat16* keys[kVectors];
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) keys[v] = entry(first + v * kLanes);
      const float* query = queries;
      for (int left = channels_.key_width; left > 0; left -= kChunk, query += kRows * kChunk) {
        _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += 8) {
          CHITU_UNROLL for (int i = 0; i < kColumns * 16; i += RunPrefetch::kTurnBytes)
              ahead.fetch();
          CHITU_UNROLL for (int v = 0; v < kVectors; v += 2) {
            add_keys(sums, v, query + k, keys, stride);
            keys[v] += 8, keys[v + 1] += 8;
          }
        }
      }
      each_sum(sums,
               [&](Floats& sum, int r, int c) { store(scores + r * kBlock + first + c, sum); });
    }
    prefetch = ahead;
  }

  // `weights` are packed rows, as deep as the block. Of the positions [begin, end), it reads only
  // those that were located: the others' weights are zero.
  template <int kRows>
  void multiply_values(const float* weights, int begin, int end, Rows y,
                       RunPrefetch& prefetch) const {
    constexpr int kColumns = tile_columns(kRows), kVectors = kColumns / kLanes;
    constexpr int kTurn = RunPrefetch::kTurnBytes / (2 * kColumns);  // entries
    const int64_t stride = cache_.width;
    begin = std::max(begin, begin_), end = std::min(end, end_);
    RunPrefetch ahead = prefetch;
    for (int column = 0; column < y.width; column += kColumns) {
      // A word has an even and an odd channel, which are summed apart and interleaved at the end.
      Floats sums[kRows][kVectors] = {};
      for (int first = begin, count; first < end; first += count) {
        const BFloat16* value = entry(first) + channels_.value_start + column;
        const float* weight = weights + packed_offset(kRows, 0, first);
        const auto add = [&](int i) __attribute__((always_inline)) {
          if (i % kTurn == 0) ahead.fetch();
          CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Floats channel = load_panel(value, v % 2, v / 2 * kLanes);
            CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
              sums[r][v] = multiply_add(channel, repeated(weight[r * kChunk + i]), sums[r][v]);
            }
          }
          value += stride;
        };
        count = std::min(kRun - first % kRun, end - first);
        if (count == kRun) {
          CHITU_UNROLL for (int i = 0; i < kRun; ++i) add(i);
        } else {
          _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) add(i);
        }
      }
      CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
        CHITU_UNROLL for (int v = 0; v < kVectors; v += 2) {
          const auto [low, high] = interleave(sums[r][v], sums[r][v + 1]);
          store_two(y[r] + column + v * kLanes, low, high);
        }
      }
    }
    prefetch = ahead;
  }

 private:
  const BFloat16* entry(unsigned i) const { return runs_[i / kRun] + i % kRun * cache_.width; }

  // Advances two vectors of each row's sums by 8 channels, which are transposed in registers.
  template <int kRows, int kVectors>
  CHITU_INLINE static void add_keys(Floats (&sums)[kRows][kVectors], int first, const float* query,
                                    const BFloat16* const* keys, int64_t stride) {
    Words words[2][4];
    CHITU_UNROLL for (int v = 0; v < 2; ++v) {
      CHITU_UNROLL for (int i = 0; i < 4; ++i) {
        words[v][i] = load_fours(keys[first + v] + i * stride, 4 * stride);
      }
      transpose_fours(words[v]);
    }
    CHITU_UNROLL for (int k = 0; k < 8; ++k) {
      CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
        const auto x = repeated(query[r * kChunk + k]);
        CHITU_UNROLL for (int v = 0; v < 2; ++v) {
          Floats& sum = sums[r][first + v];
          sum = multiply_add(of_pairs(words[v][k / 2], k % 2), x, sum);
        }
      }
    }
  }

  const PagedCache& cache_;
  const Channels channels_;
  const BFloat16* runs_[kBlock / kRun] = {};
  int begin_ = 0, end_ = 0;  // from the block's start
};

}  // namespace chitu
