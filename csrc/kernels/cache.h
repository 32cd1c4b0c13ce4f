// A layer's paged keys and values: storing them, and reading a block of them back as panels.
#pragma once

#include "kernels/tile.h"
#include "kernels/types.h"

namespace chitu {

constexpr int kBlock = 128;  // positions in a block; blocks start at its multiples

struct Cache {
  void* data;  // [pages][key, value][heads][page_size][width]
  DType dtype;
  int heads;
  int page_size;
  int width;
  const int32_t* table;  // [seats][table_stride]: the pages of each seat
  int64_t table_stride;

  int64_t value_offset() const { return int64_t(heads) * page_size * width; }

  template <class T>
  T* key(int seat, int head, int position) const {
    const int64_t page = table[seat * table_stride + position / page_size];
    return static_cast<T*>(data) +
           ((page * 2 * heads + head) * page_size + position % page_size) * width;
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

// Where one head's keys are, for the positions [begin, end) of a block. Other positions may lie
// in pages that hold anything, or that the seat doesn't have: they are never read.
template <class T>
class Block {
 public:
  int begin = 0, end = 0;  // from the block's start

  void locate(const Cache& cache, int seat, int head, int block, int from, int to) {
    const int start = block * kBlock;
    begin = std::max(from - start, 0), end = std::min(to - start, kBlock);
    width_ = cache.width, value_offset_ = cache.value_offset();
    for (int i = begin; i < end;) {
      const T* key = cache.key<T>(seat, head, start + i);
      const int stop = std::min(end, i + cache.page_size - (start + i) % cache.page_size);
      for (; i < stop; ++i, key += width_) keys_[i] = key;
    }
  }

  // As [kBlock / 32] panels whose columns are positions and whose depth is channels.
  void pack_keys(PanelElement<T>* panels) const {
    constexpr int kChannels = kPaired<T> ? 2 * kLanes : kLanes;  // in a vector of words
    const int depth = round_up(width_, kChunk);
    for (int i = begin / kPanel * kPanel; i < round_up(end, kPanel); i += kLanes) {
      const T* keys[kLanes];
      for (int r = 0; r < kLanes; ++r) {
        keys[r] = keys_[std::clamp(i + r, begin, end - 1)];  // a stand-in's score is masked
        prefetch(keys[r] + value_offset_);
      }
      auto* panel = panels + i / kPanel * kPanel * depth;
      for (int k = 0; k < depth; k += kChannels) {
        Words words[kLanes];
        const auto gather = [&](int count) {
          CHITU_UNROLL for (int r = 0; r < kLanes; ++r) words[r] = load_words(keys[r] + k, count);
        };
        width_ - k >= kChannels ? gather(kChannels) : gather(width_ - k);
        transpose(words);
        auto* to = panel + panel_offset<PanelElement<T>>(k, i % kPanel);
        CHITU_UNROLL for (int r = 0; r < kLanes; ++r) {
          store_bytes(to + r * (kChannels / kLanes) * kPanel, words[r]);
        }
      }
    }
  }

  // As [width / 32] panels whose columns are channels and whose depth is kBlock positions.
  // Meanwhile it asks memory for the keys of the block that comes next.
  void pack_values(PanelElement<T>* panels, const Block& next) const {
    const int columns = round_up(width_, kPanel);
    for (int i = begin / kChunk * kChunk; i < round_up(end, kChunk); i += 2) {
      const T* values[2];
      int widths[2];
      for (int r = 0; r < 2; ++r) {
        values[r] = keys_[std::clamp(i + r, begin, end - 1)] + value_offset_;
        widths[r] = begin <= i + r && i + r < end ? width_ : 0;
        if (next.begin <= i + r && i + r < next.end) prefetch(next.keys_[i + r]);
      }
      for (int c = 0; c < columns; c += kLanes) {
        const Floats even = load(values[0] + c, widths[0] - c);
        const Floats odd = load(values[1] + c, widths[1] - c);
        auto* to = panels + c / kPanel * kPanel * kBlock;
        to += panel_offset<PanelElement<T>>(i, c % kPanel);
        if constexpr (kPaired<T>) {
          store_bytes(to, Words(even) >> 16 | Words(odd));
        } else {
          store(to, even), store(to + kPanel, odd);
        }
      }
    }
  }

 private:
  CHITU_INLINE static Words load_words(const T* from, int count) {
    if constexpr (kPaired<T>) return load_bytes<Words>(from, 2 * count);
    return Words(load(from, count));
  }

  CHITU_INLINE void prefetch(const T* row) const {
    for (int i = 0; i < width_; i += 64 / sizeof(T)) __builtin_prefetch(row + i, 0, 2);
  }

  const T* keys_[kBlock];
  int width_ = 0;
  int64_t value_offset_ = 0;
};

}  // namespace chitu
