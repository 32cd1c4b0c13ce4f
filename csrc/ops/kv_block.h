// Reads a block of a paged cache's entries as panels.
#pragma once

#include "gemm/tile.h"
#include "ops/ops.h"

namespace chitu {

constexpr int kBlock = 128;  // positions in a block; blocks start at its multiples

// Packing a block takes about as long as this many queries take to meet it.
constexpr int kPackingCost = 8;

// Prefetches are paced in shares of a block, and a whole block has this many.
constexpr int kEntryShares = 256, kBlockShares = kBlock * kEntryShares;

template <class F>
CHITU_INLINE void with_entries(const PagedCache& cache, const F& f) {
  cache.dtype == DType::float8_e4m3fn ? f(Float8{}) : with_float(cache.dtype, f);
}

// Where an entry has its key and its value.
struct Channels {
  int key_width, value_start, value_width;
};

// Other types are widened as they are packed, so that a panel is always made of 32-bit words.
template <class T>
using PanelElement = std::conditional_t<kPaired<T>, BFloat16, float>;

// Where one head's entries are, for some positions of a block. The others may lie in pages that
// hold anything, or that the slot doesn't have, so an entry of zeros stands in for them.
//
// Pages are scattered, and the processor can't foresee them. So the work on a block is interleaved
// with prefetches of the one that comes next.
template <class T>
class KVBlock {
 public:
  using P = PanelElement<T>;

  KVBlock(const PagedCache& cache, Channels channels, const T* zeros)
      : cache_(cache), channels_(channels), zeros_(zeros) {}

  // Finds the positions [from, to) of the slot, as far as they are in this block.
  void locate(int slot, int head, int block, int from, int to) {
    const int start = block * kBlock, size = cache_.page_size;
    from = std::max(from - start, 0), to = std::min(to - start, kBlock);
    begin_ = from, end_ = to;
    if (transposed()) begin_ = from / kRun * kRun, end_ = (to + kRun - 1) / kRun * kRun;
    fetched_ = begin_, due_ = begin_ * kEntryShares;
    std::fill_n(entries_, kBlock, zeros_), std::fill_n(values_, kBlock, zeros_);
    for (int i = begin_; i < end_;) {
      const T* entry = cache_.entry<T>(slot, head, start + i);
      __builtin_prefetch(entry);  // so that its address is translated before the rest is asked for
      for (const int stop = std::min(end_, i + size - (start + i) % size); i < stop; ++i) {
        entries_[i] = entry, entry += cache_.width;
      }
    }
    for (int i = from; i < to; ++i) {
      values_[i] = transposed() ? entries_[i / kRun * kRun] + cache_.value_offset(i)
                                : entries_[i] + channels_.value_start;
    }
  }

  // The same for a list of entries, which takes the place of the slot's own.
  void locate(int slot, int head, int block, const int32_t* indices, int count) {
    due_ = fetched_ = begin_ = 0, end_ = std::min(count - block * kBlock, kBlock);
    for (int i = 0; i < kBlock; ++i) {
      entries_[i] = i < end_ ? cache_.entry<T>(slot, head, indices[block * kBlock + i]) : zeros_;
      values_[i] = entries_[i] + channels_.value_start;
    }
  }

  // Keys become [kBlock / 32] panels, whose columns are positions and whose depth is channels.
  // Values become [width / 32] panels, whose columns are channels and whose depth is positions.
  // Meanwhile it prefetches `share` of the next block, evenly: a burst would stall the core.
  void pack(P* keys, P* values, KVBlock& next, int share = kBlockShares * 3 / 4) const {
    const int key_width = channels_.key_width, value_width = channels_.value_width;
    const int depth = round_up(key_width, kChunk);
    const int pace = share * kChannels / (kBlock / kLanes * (depth + value_width));
    for (int i = 0; i < kBlock; i += kLanes) {
      if (i < begin_ / kChunk * kChunk || i >= round_up(end_, kChunk)) continue;

      for (int c = 0; c < depth; c += kChannels) {
        next.prefetch(pace);
        P* to = keys + i / kPanel * kPanel * depth + panel_offset<P>(c, i % kPanel);
        const int left = key_width - c;
        left >= kChannels ? pack_keys(i, c, kChannels, to) : pack_keys(i, c, left, to);
      }

      for (int c = 0; c < round_up(value_width, kPanel); c += kChannels) {
        const int left = value_width - c;
        next.prefetch(pace);
        P* to = values + c / kPanel * kPanel * kBlock + panel_offset<P>(i, c % kPanel);
        left >= kChannels ? pack_values(i, c, kChannels, to) : pack_values(i, c, left, to);
      }
    }
  }

  int entries() const { return std::max(end_ - begin_, 0); }

  // Asks for `share` more of the block, if there is any left.
  CHITU_INLINE void prefetch(int share) {
    const int stop = std::min((due_ += share) / kEntryShares, end_);
    if (stop <= fetched_) return;
    const int bytes = cache_.width * sizeof(T);
    for (int i = fetched_; i < stop; ++i) {
      const char* entry = reinterpret_cast<const char*>(entries_[i]);
      int at = 0;
      for (; at + 256 <= bytes; at += 256) {
        CHITU_UNROLL for (int line = 0; line < 256; line += 64)
            __builtin_prefetch(entry + at + line);
      }
      for (; at < bytes; at += 64) __builtin_prefetch(entry + at);
    }
    fetched_ = stop;
  }

 private:
  static constexpr int kChannels = kPaired<T> ? 2 * kLanes : kLanes;  // in a vector of words

  bool transposed() const { return kPaired<T> && cache_.transposed; }

  CHITU_INLINE static Words load_words(const T* from, int count) {
    if constexpr (kPaired<T>) return load_bytes<Words>(from, 2 * count);
    return Words(load(from, count));
  }

  // These two take kLanes positions from i on, and channels from c on.

  CHITU_INLINE void pack_keys(int i, int c, int count, P* to) const {
    Words words[kLanes];
    if (const T* run = entries_[i / kRun * kRun]; transposed() && run != zeros_) {
      const T* pairs = run + c * kRun + i % kRun * 2;
      CHITU_UNROLL for (int r = 0; r < kLanes; ++r) words[r] =
          load_bytes<Words>(pairs + r * 2 * kRun);
    } else {
      CHITU_UNROLL for (int r = 0; r < kLanes; ++r) words[r] =
          load_words(entries_[i + r] + c, count);
      transpose(words);
    }
    CHITU_UNROLL for (int r = 0; r < kLanes; ++r) {
      store_bytes(to + r * (kChannels / kLanes) * kPanel, words[r]);
    }
  }

  CHITU_INLINE void pack_values(int i, int c, int count, P* to) const {
    for (int r = i; r < i + kLanes; r += 2, to += 2 * kPanel) {
      const Words a = load_words(values_[r] + c, count), b = load_words(values_[r + 1] + c, count);
      if constexpr (kPaired<T>) {
        const auto [first, second] = interleave(pair_up(a, b, false), pair_up(a, b, true));
        store_bytes(to, first), store_bytes(to + 2 * kLanes, second);
      } else {
        store_bytes(to, a), store_bytes(to + kPanel, b);
      }
    }
  }

  const PagedCache& cache_;
  const Channels channels_;
  const T* zeros_;
  const T* entries_[kBlock] = {};  // in a transposed cache, these cover whole runs
  const T* values_[kBlock] = {};
  int begin_ = 0, end_ = 0, fetched_ = 0;  // from the block's start
  int due_ = 0;                            // the share that has been asked for
};

}  // namespace chitu
