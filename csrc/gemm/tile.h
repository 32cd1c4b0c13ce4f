// The GEMM microkernel: a row tile, which is a few packed rows, times a panel of 32 columns.
//
//   packed rows   [depth / 32][rows][32]
//
// Depth is padded with zeros to a multiple of 32. Each output has one accumulator that runs along
// the depth in order, so its bits depend neither on the other rows nor on how the depth is cut.
#pragma once

#include <array>

#include "formats/panel.h"

namespace chitu {

// NEON has many registers, but a row of a panel takes eight of them.
constexpr bool kIsNarrow = kLanes == 4 && kTileRows > 8;

// What packed rows hold, to meet a panel of T.
template <class T>
using PackedElement = std::conditional_t<kPaired<T> && kHasPairDot, BFloat16, float>;

// The most rows that are packed together, as S.
template <class S>
constexpr int kPackedRows = kPaired<S> && kHasAmx ? 2 * kAmxRows : kTileRows;

constexpr int packed_offset(int rows, int row, int k) {
  return (k / kChunk * rows + row) * kChunk + k % kChunk;
}

// The activations of one row tile.
template <class S>
struct PackedRows {
  S* data;
  int rows;

  CHITU_INLINE void fill(int row, const float* from, int width) const {
    for (int k = 0; k < width; k += kChunk) {
      S* to = data + packed_offset(rows, row, k);
      CHITU_UNROLL for (int i = 0; i < kChunk; i += 2 * kLanes) {
        const int at = k + i, left = width - at;
        store_two(to + i, load(from + at, left), load(from + at + kLanes, left - kLanes));
      }
    }
  }
};

// Rows cut into the fewest row tiles, of nearly equal height.
struct RowTiles {
  int rows;
  int max_height;
  int count = ceil_div(rows, max_height);

  int first_row(int tile) const { return int64_t(rows) * tile / count; }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
};

template <class T>
struct Tile {
  const PackedElement<T>* packed;
  const T* panel;
  int depth;
  float* sums;  // [rows][stride]
  int64_t stride;
  bool resume;  // add to the sums, rather than start from zero
};

// Calls f(sum, row, column) for every accumulator.
template <class V, int kRows, int kVectors, class F>
CHITU_INLINE void each_sum(V (&sums)[kRows][kVectors], const F& f) {
  CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) f(sums[r][v], r, v * kLanes);
  }
}

// Advances every accumulator by two steps of depth.
template <class T, int kRows, int kVectors>
CHITU_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const PackedElement<T>* packed,
                             const T* panel) {
  if constexpr (kPaired<T> && kHasPairDot) {
    Words w[kVectors];
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
      w[v] = load_bytes<Words>(panel + 2 * v * kLanes);
    }
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      const auto x = repeated(load_bytes<uint32_t>(packed + r * kChunk));
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = pair_dot_add(w[v], x, sums[r][v]);
      }
    }
  } else {
    CHITU_UNROLL for (int k = 0; k < 2; ++k) {
      Floats w[kVectors];
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = load_panel(panel, k, v * kLanes);
      CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
        const auto x = repeated(packed[r * kChunk + k]);
        CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = multiply_add(w[v], x, sums[r][v]);
        }
      }
    }
  }
}

// Columns that fit the registers at once. Few rows take more, to hide the adder's latency.
constexpr int tile_columns(int rows) {
  constexpr unsigned kSums = kIsNarrow ? 20 : 8;
  return std::min(kPanel, kLanes * std::max(2, int(std::bit_floor(kSums / rows))));
}

template <class T, int kLines, int kRows>
void multiply_rows(const Tile<T>& p, Prefetch& prefetch) {
  constexpr int kVectors = tile_columns(kRows) / kLanes;
  Prefetch ahead = prefetch;
  const int64_t stride = p.stride;
  _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += tile_columns(kRows)) {
    float* const out = p.sums + column;
    Floats sums[kRows][kVectors];
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = p.resume ? load(out + r * stride + v * kLanes) : Floats{};
      }
    }
    const auto* packed = p.packed;
    const T* panel = p.panel + panel_offset<T>(0, column);
    int left = p.depth;
    do {  // if the loop might not run, GCC would pass the sums through the stack
      _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += 2, panel += 2 * kPanel) {
        ahead.fetch<kLines>();
        if constexpr (kRows > 4 && !kHasPairDot) {  // a chunk's rows would all miss the L1 at once
          CHITU_UNROLL for (int i = 0; i < 2 * kRows; i += 16) {
            __builtin_prefetch(packed + (kChunk + k) * kRows + i);
          }
        }
        accumulate<T>(sums, packed + k, panel);
      }
      packed += kRows * kChunk;
    } while ((left -= kChunk) > 0);
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + r * stride + v * kLanes, sums[r][v]);
      }
    }
  }
  prefetch = ahead;
}

// AMX rounds once for a chunk, unlike the vectors. So it takes every row tile, even of one row.
CHITU_INLINE void multiply_on_amx(int rows, const Tile<BFloat16>& p, int lines,
                                  Prefetch& prefetch) {
  with_amx_sums(rows, [&](auto sums) {
    const Tile<BFloat16> tile = p;
    Prefetch ahead = prefetch;
    tile.resume ? sums.load(tile.sums, tile.stride) : sums.clear();
    for (int k = 0; k < tile.depth; k += kChunk) {
      ahead.fetch_lines(lines * kChunk / 2);
      sums.add(tile.packed + k * rows, tile.panel + k * kPanel);
    }
    sums.store(tile.sums, tile.stride);
    prefetch = ahead;
  });
}

// It prefetches kLines times for every two of depth: by default, as many lines as it reads.
template <class T, int kLines = sizeof(T)>
void multiply_tile(int rows, const Tile<T>& tile, Prefetch& prefetch) {
  if constexpr (kPaired<T> && kHasAmx) {
    multiply_on_amx(rows, tile, kLines, prefetch);
  } else {
    static constexpr auto kByRows = []<int... i>(std::integer_sequence<int, i...>) {
      return std::array{multiply_rows<T, kLines, i + 1>...};
    }(std::make_integer_sequence<int, kTileRows>());
    kByRows[rows - 1](tile, prefetch);
  }
}

// Attention and the indexer share these, so tile.cpp compiles them once.
extern template void multiply_tile<float, 0>(int, const Tile<float>&, Prefetch&);
extern template void multiply_tile<BFloat16, 0>(int, const Tile<BFloat16>&, Prefetch&);

}  // namespace chitu
