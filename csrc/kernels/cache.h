// A layer's paged cache: storing entries, and reading a block of them back as panels.
#pragma once

#include "kernels/tile.h"
#include "kernels/types.h"

namespace chitu {

constexpr int kBlock = 128;  // positions in a block; blocks start at its multiples

struct Cache {
  void* data;  // [pages][heads][page_size][width], where page_size counts entries
  DType dtype;
  int64_t page_stride;
  int heads;
  int page_size;
  int width;
  const int32_t* table;  // [seats][table_stride]: the pages of each seat
  int64_t table_stride;
  int stride;  // tokens that an entry stands for
  int span;    // tokens of a page. With too few entries for them, it keeps the latest

  template <class T>
  T* slot(int seat, int head, int nth_page, int index) const {
    const int64_t page = table[seat * table_stride + nth_page];
    return static_cast<T*>(data) + page * page_stride + (head * page_size + index) * int64_t(width);
  }

  // A seat's nth entry, where all are kept.
  template <class T>
  T* entry(int seat, int head, int n) const {
    return slot<T>(seat, head, n / page_size, n % page_size);
  }

  // The one that the token at this position has a part in.
  template <class T>
  T* entry_of(int seat, int head, int position) const {
    return slot<T>(seat, head, position / span, position % span / stride % page_size);
  }

  // How many are complete with the token at this position.
  int count(int position) const { return stride == 1 ? position + 1 : (position + 1) / stride; }
};

template <class F>
CHITU_INLINE void with_entries(const Cache& cache, const F& f) {
  cache.dtype == DType::float8 ? f(Float8{}) : with_float(cache.dtype, f);
}

// Writes each head of x into its entry, from `channel` on. Of rows with one entry, the last does.
inline void store_entries(Step step, Heads x, const int32_t* seats, const int32_t* positions,
                          Cache cache, int channel) {
  with_entries(cache, [&]<class T>(T) {
    step.each_row(x.count * x.width, [&](int row) {
      const int position = positions[row], lap = cache.page_size * cache.stride;
      const bool overtaken = position % cache.span + lap < cache.span && row + lap < step.rows &&
                             seats[row + lap] == seats[row];
      if (overtaken || (position + 1) % cache.stride) return;
      for (int head = 0; head < x.count; ++head) {
        T* to = cache.entry_of<T>(seats[row], head, position) + channel;
        for (int i = 0, left = x.width; left > 0; i += kLanes, left -= kLanes) {
          store(to + i, load(x.at(row, head) + i, left), left);
        }
      }
    });
  });
}

// Where an entry has its key and its value.
struct Channels {
  int key_width, value_start, value_width;
};

// Other types are widened as they are packed, so that a panel is always made of 32-bit words.
template <class T>
using PanelElement = std::conditional_t<kPaired<T>, BFloat16, float>;

// Where one head's entries are, for some positions of a block. The others may lie in pages that
// hold anything, or that the seat doesn't have, so an entry of zeros stands in for them.
//
// Pages are scattered, and the processor can't foresee them. So the work on a block is strewn with
// prefetches of the one that comes next.
template <class T>
class Block {
 public:
  using P = PanelElement<T>;

  Block(const Cache& cache, Channels channels, const T* zeros)
      : cache_(cache), channels_(channels), zeros_(zeros) {}

  // Finds the positions [from, to) of the seat, as far as they are in this block.
  void locate(int seat, int head, int block, int from, int to) {
    const int start = block * kBlock, size = cache_.page_size;
    fetched_ = begin_ = std::max(from - start, 0), end_ = std::min(to - start, kBlock);
    std::fill_n(entries_, kBlock, zeros_);
    for (int i = begin_; i < end_;) {
      const T* entry = cache_.entry<T>(seat, head, start + i);
      for (const int stop = std::min(end_, i + size - (start + i) % size); i < stop; ++i) {
        entries_[i] = entry, entry += cache_.width;
      }
    }
  }

  // The same for a list of entries, which takes the place of the seat's own.
  void locate(int seat, int head, int block, const int32_t* chosen, int count) {
    fetched_ = begin_ = 0, end_ = std::min(count - block * kBlock, kBlock);
    for (int i = 0; i < kBlock; ++i) {
      entries_[i] = i < end_ ? cache_.entry<T>(seat, head, chosen[block * kBlock + i]) : zeros_;
    }
  }

  // Keys become [kBlock / 32] panels, whose columns are positions and whose depth is channels.
  // Values become [width / 32] panels, whose columns are channels and whose depth is positions.
  void pack(P* keys, P* values, Block& next) const {
    const auto [key_width, value_start, value_width] = channels_;
    const int depth = round_up(key_width, kChunk);
    // Three quarters of the next block, evenly: a burst of prefetches stalls the core.
    const int pace = ceil_div(kLanes * 3 / 4 * kChannels, depth + value_width);
    for (int i = 0; i < kBlock; i += kLanes) {
      if (i < begin_ / kChunk * kChunk || i >= round_up(end_, kChunk)) continue;

      for (int c = 0; c < depth; c += kChannels) {
        next.prefetch(pace);
        P* to = keys + i / kPanel * kPanel * depth + panel_offset<P>(c, i % kPanel);
        const int left = key_width - c;
        left >= kChannels ? pack_keys(i, c, kChannels, to) : pack_keys(i, c, left, to);
      }

      for (int c = 0; c < round_up(value_width, kPanel); c += kChannels) {
        const int from = value_start + c, left = value_width - c;
        next.prefetch(pace);
        P* to = values + c / kPanel * kPanel * kBlock + panel_offset<P>(i, c % kPanel);
        left >= kChannels ? pack_values(i, from, kChannels, to) : pack_values(i, from, left, to);
      }
    }
  }

  // As many entries more, if there are any.
  CHITU_INLINE void prefetch(int count) {
    const int bytes = cache_.width * sizeof(T), stop = std::min(fetched_ + count, end_);
    for (int i = fetched_; i < stop; ++i) {
      const char* entry = reinterpret_cast<const char*>(entries_[i]);
      for (int at = 0; at < bytes; at += 64) __builtin_prefetch(entry + at);
    }
    fetched_ += count;
  }

 private:
  static constexpr int kChannels = kPaired<T> ? 2 * kLanes : kLanes;  // in a vector of words

  CHITU_INLINE static Words load_words(const T* from, int count) {
    if constexpr (kPaired<T>) return load_bytes<Words>(from, 2 * count);
    return Words(load(from, count));
  }

  // These two take kLanes positions from i on, and channels from c on.

  CHITU_INLINE void pack_keys(int i, int c, int count, P* to) const {
    Words words[kLanes];
    CHITU_UNROLL for (int r = 0; r < kLanes; ++r) words[r] = load_words(entries_[i + r] + c, count);
    transpose(words);
    CHITU_UNROLL for (int r = 0; r < kLanes; ++r) {
      store_bytes(to + r * (kChannels / kLanes) * kPanel, words[r]);
    }
  }

  CHITU_INLINE void pack_values(int i, int c, int count, P* to) const {
    for (int r = i; r < i + kLanes; r += 2, to += 2 * kPanel) {
      const Words a = load_words(entries_[r] + c, count),
                  b = load_words(entries_[r + 1] + c, count);
      if constexpr (kPaired<T>) {
        const auto [first, second] = interleave((a & 0xffff) | b << 16, a >> 16 | (b & 0xffff0000));
        store_bytes(to, first), store_bytes(to + 2 * kLanes, second);
      } else {
        store_bytes(to, a), store_bytes(to + kPanel, b);
      }
    }
  }

  const Cache& cache_;
  const Channels channels_;
  const T* zeros_;
  const T* entries_[kBlock];
  int begin_ = 0, end_ = 0, fetched_ = 0;  // from the block's start
};

}  // namespace chitu
