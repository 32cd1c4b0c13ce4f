// A layer's paged keys and values: storing them, and reading a block of them back as panels.
#pragma once

#include "kernels/tile.h"
#include "kernels/types.h"

namespace chitu {

constexpr int kBlock = 128;  // positions in a block; blocks start at its multiples

struct Cache {
  void* data;  // [pages][key, value][heads][page_size][width]
  DType dtype;
  int64_t page_stride;
  int heads;
  int page_size;
  int width;
  const int32_t* table;  // [seats][table_stride]: the pages of each seat
  int64_t table_stride;

  int64_t value_offset() const { return int64_t(heads) * page_size * width; }

  template <class T>
  T* key(int seat, int head, int position) const {
    const int64_t page = table[seat * table_stride + position / page_size];
    return static_cast<T*>(data) + page * page_stride +
           (head * page_size + position % page_size) * int64_t(width);
  }
};

inline void store_kv(Step step, Rows k, Rows v, const int32_t* seats, const int32_t* positions,
                     Cache cache) {
  with_element(cache.dtype, [&]<class T>(T) {
    step.each_row(2 * k.width, [&](int row) {
      for (int head = 0; head < cache.heads; ++head) {
        T* key = cache.key<T>(seats[row], head, positions[row]);
        for (int i = 0, left = cache.width; left > 0; i += kLanes, left -= kLanes) {
          const int from = head * cache.width + i;
          store(key + i, load(k[row] + from, left), left);
          store(key + cache.value_offset() + i, load(v[row] + from, left), left);
        }
      }
    });
  });
}

// Float16 is widened as it is packed, so that a panel is always made of 32-bit words.
template <class T>
using PanelElement = std::conditional_t<kPaired<T>, BFloat16, float>;

// Where one head's keys and values are, for some positions of a block. The others may lie in pages
// that hold anything, or that the seat doesn't have, so a row of zeros stands in for them.
//
// Pages are scattered, and the processor can't foresee them. So packing a row prefetches the same
// row of the block that comes next.
template <class T>
class Block {
 public:
  using P = PanelElement<T>;

  Block(const Cache& cache, const T* zeros) : cache_(cache), zeros_(zeros) {}

  // Finds the positions [from, to) of the seat, as far as they are in this block.
  void locate(int seat, int head, int block, int from, int to) {
    const int start = block * kBlock, size = cache_.page_size;
    begin_ = std::max(from - start, 0), end_ = std::min(to - start, kBlock);
    std::fill_n(keys_, kBlock, zeros_), std::fill_n(values_, kBlock, zeros_);
    for (int i = begin_; i < end_;) {
      const T* key = cache_.key<T>(seat, head, start + i);
      for (const int stop = std::min(end_, i + size - (start + i) % size); i < stop; ++i) {
        keys_[i] = key, values_[i] = key + cache_.value_offset();
        key += cache_.width;
      }
    }
  }

  // Keys become [kBlock / 32] panels, whose columns are positions and whose depth is channels.
  // Values become [width / 32] panels, whose columns are channels and whose depth is positions.
  void pack(P* keys, P* values, const Block& next) const {
    const int width = cache_.width, padded = round_up(width, kChunk);
    const int first = begin_ / kChunk * kChunk, last = round_up(end_, kChunk);
    for (int i = 0; i < kBlock; i += kLanes) {
      for (int c = 0; c < padded; c += kChannels) {
        if (i < first || i >= last) {
          for (int r = i; r < i + kLanes; ++r) next.prefetch(r, c);
        } else if (width - c >= kChannels) [[likely]] {
          pack_square(i, c, kChannels, keys + i / kPanel * kPanel * padded, values, next);
        } else {
          pack_square(i, c, width - c, keys + i / kPanel * kPanel * padded, values, next);
        }
      }
    }
  }

 private:
  static constexpr int kChannels = kPaired<T> ? 2 * kLanes : kLanes;  // in a vector of words

  CHITU_INLINE static Words load_words(const T* from, int count) {
    if constexpr (kPaired<T>) return load_bytes<Words>(from, 2 * count);
    return Words(load(from, count));
  }

  CHITU_INLINE void prefetch(int row, int channel) const {
    if (kChannels * sizeof(T) < 64 && channel * sizeof(T) % 64) return;
    __builtin_prefetch(keys_[row] + channel, 0, 2);
    __builtin_prefetch(values_[row] + channel, 0, 2);
  }

  // Packs kLanes positions from i on, and `count` channels from c on.
  CHITU_INLINE void pack_square(int i, int c, int count, P* key_panel, P* values,
                                const Block& next) const {
    Words words[kLanes];
    CHITU_UNROLL for (int r = 0; r < kLanes; ++r) words[r] = load_words(keys_[i + r] + c, count);
    transpose(words);
    P* to = key_panel + panel_offset<P>(c, i % kPanel);
    CHITU_UNROLL for (int r = 0; r < kLanes; ++r) {
      store_bytes(to + r * (kChannels / kLanes) * kPanel, words[r]);
    }

    to = values + c / kPanel * kPanel * kBlock + panel_offset<P>(i, c % kPanel);
    for (int r = i; r < i + kLanes; r += 2, to += 2 * kPanel) {
      next.prefetch(r, c), next.prefetch(r + 1, c);
      const Words a = load_words(values_[r] + c, count), b = load_words(values_[r + 1] + c, count);
      if constexpr (kPaired<T>) {
        const Words even = (a & 0xffff) | b << 16, odd = a >> 16 | (b & 0xffff0000);
        store_bytes(to, shuffle(even, odd, [](int j) { return j % 2 * kLanes + j / 2; }));
        store_bytes(to + 2 * kLanes,
                    shuffle(even, odd, [](int j) { return j % 2 * kLanes + (kLanes + j) / 2; }));
      } else {
        store_bytes(to, a), store_bytes(to + kPanel, b);
      }
    }
  }

  const Cache& cache_;
  const T* zeros_;
  const T *keys_[kBlock], *values_[kBlock];
  int begin_ = 0, end_ = 0;  // from the block's start
};

}  // namespace chitu
