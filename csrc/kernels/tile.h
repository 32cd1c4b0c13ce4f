// The one matrix product: a strip of a few rows times a panel of 32 columns.
//
//   panel   [depth][32], or [depth / 2][32][2] in bfloat16
//   strip   [depth / 32][rows][32]
//
// Depth is padded with zeros to a multiple of 32. Each output has one accumulator that runs along
// the depth in order, so its bits depend neither on the other rows nor on how the depth is cut.
#pragma once

#include <array>

#include "kernels/amx.h"

namespace chitu {

constexpr int kPanel = 32;  // columns in a panel
constexpr int kChunk = 32;  // depth that a strip keeps together
constexpr int kPageBytes = 4096;

// The cores that have AMX read a few pages side by side two fifths faster than one after another.
// Only the prefetches need to go in that order.
constexpr int kWovenPages = kHasAmx ? 4 : 1;

// Of weights requested from memory and not yet needed.
constexpr int kLeadBytes = kWovenPages * kPageBytes;

template <class T>
constexpr bool kPaired = std::is_same_v<T, BFloat16>;

// What a strip holds, to meet a panel of T.
template <class T>
using StripElement = std::conditional_t<kPaired<T> && kHasPairDot, BFloat16, float>;

// The most rows of a strip that holds S.
template <class S>
constexpr int kStripRows = kPaired<S> && kHasAmx ? 2 * kAmxRows : kTileRows;

template <class T>
constexpr int panel_offset(int k, int column) {
  return kPaired<T> ? (k & ~1) * kPanel + 2 * column + (k & 1) : k * kPanel + column;
}

constexpr int strip_offset(int rows, int row, int k) {
  return (k / kChunk * rows + row) * kChunk + k % kChunk;
}

template <class S>
CHITU_INLINE void fill_strip_row(S* strip, int rows, int row, const float* from, int width) {
  for (int k = 0; k < width; k += kChunk) {
    S* to = strip + strip_offset(rows, row, k);
    CHITU_UNROLL for (int i = 0; i < kChunk; i += 2 * kLanes) {
      const int at = k + i, left = width - at;
      store_two(to + i, load(from + at, left), load(from + at + kLanes, left - kLanes));
    }
  }
}

// Rows cut into the fewest strips, of nearly equal height.
struct Strips {
  int rows;
  int tallest;
  int count = ceil_div(rows, tallest);

  int first_row(int strip) const { return int64_t(rows) * strip / count; }
  int height(int strip) const { return first_row(strip + 1) - first_row(strip); }
};

// A pointer that runs ahead of the product: `step` bytes at a time.
struct Prefetch {
  const char* at;
  int64_t step;

  template <int kTimes>
  CHITU_INLINE void fetch() {
    CHITU_UNROLL for (int i = 0; i < kTimes; ++i, at += step) request(at);
  }

  // The same distance, asking for each line once.
  CHITU_INLINE void fetch_lines(int times) {
    const char* line = at + (-uintptr_t(at) & 63);
    for (at += times * step; line < at; line += 64) request(line);
  }

  // Within each run of woven pages, the lines take turns among the pages.
  CHITU_INLINE static void request(const char* nominal) {
    const uintptr_t within = uintptr_t(nominal) % kLeadBytes, line = within / 64;
    const uintptr_t woven = line % kWovenPages * kPageBytes + line / kWovenPages * 64;
    __builtin_prefetch(kWovenPages == 1 ? nominal : nominal - within + woven, 0, 2);
  }
};

template <class T>
struct Tile {
  const StripElement<T>* strip;
  const T* panel;
  int depth;
  float* sums;  // [rows][stride]
  int64_t stride;
  bool resume;  // add to the sums, rather than start from zero
};

// Row k (0 or 1) of the panel, from `column` on.
template <class T>
CHITU_INLINE Floats load_panel(const T* panel, int k, int column) {
  if constexpr (kPaired<T>) {
    const Words pairs = load_bytes<Words>(panel + 2 * column);
    return Floats(k ? pairs & 0xffff0000 : pairs << 16);
  } else {
    return load(panel + k * kPanel + column);
  }
}

// Calls f(sum, row, column) for every accumulator.
template <class V, int kRows, int kVectors, class F>
CHITU_INLINE void each_sum(V (&sums)[kRows][kVectors], const F& f) {
  CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) f(sums[r][v], r, v * kLanes);
  }
}

// Calls f<n>(), for n from 1 to kMost.
template <int kMost, class F>
CHITU_INLINE void with_constant(int n, const F& f) {
  [&]<int... i>(std::integer_sequence<int, i...>) {
    ((n == i + 1 ? f.template operator()<i + 1>() : void()), ...);
  }(std::make_integer_sequence<int, kMost>());
}

// Advances every accumulator by two steps of depth.
template <class T, int kRows, int kVectors>
CHITU_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const StripElement<T>* strip,
                             const T* panel) {
  if constexpr (kPaired<T> && kHasPairDot) {
    Words w[kVectors];
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
      w[v] = load_bytes<Words>(panel + 2 * v * kLanes);
    }
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      const Words x = load_bytes<uint32_t>(strip + r * kChunk) + Words{};
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = pair_dot_add(w[v], x, sums[r][v]);
      }
    }
  } else {
    CHITU_UNROLL for (int k = 0; k < 2; ++k) {
      Floats w[kVectors];
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = load_panel(panel, k, v * kLanes);
      CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats x = splat(strip[r * kChunk + k]);
        CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = multiply_add(w[v], x, sums[r][v]);
        }
      }
    }
  }
}

// Columns that fit the registers at once. Few rows take more, to hide the adder's latency.
constexpr int tile_columns(int rows) {
  return std::min(kPanel, kLanes * std::max(2, int(std::bit_floor(8u / rows))));
}

template <class T, int kLines, int kRows>
void multiply_rows(const Tile<T>& p, Prefetch& prefetch) {
  constexpr int kVectors = tile_columns(kRows) / kLanes;
  Prefetch ahead = prefetch;
  const int64_t stride = p.stride;
  for (int column = 0; column < kPanel; column += tile_columns(kRows)) {
    float* const out = p.sums + column;
    Floats sums[kRows][kVectors];
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = p.resume ? load(out + r * stride + v * kLanes) : Floats{};
      }
    }
    const auto* strip = p.strip;
    const T* panel = p.panel + panel_offset<T>(0, column);
    for (int left = p.depth; left > 0; left -= kChunk, strip += kRows * kChunk) {
      _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += 2, panel += 2 * kPanel) {
        ahead.fetch<kLines>();
        if constexpr (kRows > 4 && !kHasPairDot) {  // a chunk's rows would all miss the L1 at once
          CHITU_UNROLL for (int i = 0; i < 2 * kRows; i += 16) {
            __builtin_prefetch(strip + (kChunk + k) * kRows + i);
          }
        }
        accumulate<T>(sums, strip + k, panel);
      }
    }
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + r * stride + v * kLanes, sums[r][v]);
      }
    }
  }
  prefetch = ahead;
}

// AMX rounds once for a chunk, unlike the vectors. So it takes every strip, even of one row.
inline void multiply_on_amx(int rows, const Tile<BFloat16>& p, int lines, Prefetch& prefetch) {
  with_amx_sums(rows, [&](auto sums) {
    const Tile<BFloat16> tile = p;
    Prefetch ahead = prefetch;
    tile.resume ? sums.load(tile.sums, tile.stride) : sums.clear();
    for (int k = 0; k < tile.depth; k += kChunk) {
      ahead.fetch_lines(lines * kChunk / 2);
      sums.add(tile.strip + k * rows, tile.panel + k * kPanel);
    }
    sums.store(tile.sums, tile.stride);
    prefetch = ahead;
  });
}

// It prefetches kLines times for every two of depth: by default, as many lines as it reads.
template <class T, int kLines = sizeof(T)>
CHITU_INLINE void multiply(int rows, const Tile<T>& tile, Prefetch& prefetch) {
  if constexpr (kPaired<T> && kHasAmx) {
    multiply_on_amx(rows, tile, kLines, prefetch);
  } else {
    static constexpr auto kByRows = []<int... i>(std::integer_sequence<int, i...>) {
      return std::array{multiply_rows<T, kLines, i + 1>...};
    }(std::make_integer_sequence<int, kTileRows>());
    kByRows[rows - 1](tile, prefetch);
  }
}

}  // namespace chitu
