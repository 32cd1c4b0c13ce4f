// A band of rows, packed into strips, times one panel of weights in any format.
#pragma once

#include "kernels/byte_tile.h"

namespace chitu {

constexpr int kBandRows = 336;     // at most
constexpr int kBlockDepth = 1024;  // of weights that stay in the L2 cache while the strips pass

struct Band {
  DType operand;  // what the strips hold
  int depth;
  Strips strips;
  char* data = nullptr;

  Band(DType operand, int depth, int rows)
      : operand(operand), depth(depth), strips{rows, tallest(operand, rows)} {}

  // Two strips that each expand compressed weights beat one that is too tall to.
  static int tallest(DType operand, int rows) {
    if (operand == DType::int8) return kByteTileRows;
    if (operand == DType::bfloat16 && kHasAmx) return kStripRows<BFloat16>;
    return kLanes == 16 && rows <= kTileRows ? kFusedRows : kTileRows;
  }

  static int64_t row_bytes(DType operand, int depth) {
    if (operand == DType::int8) return depth / kChunk * sizeof(ByteChunk);
    return depth * (operand == DType::bfloat16 ? 2 : 4);
  }

  // Strip number s, from depth k on.
  template <class S>
  S* strip(int s, int k) const {
    return reinterpret_cast<S*>(data + strips.first_row(s) * row_bytes(operand, depth) +
                                strips.height(s) * row_bytes(operand, k));
  }

  void fill(int s, int row, const float* from, int width) const {
    const auto as = [&]<class S>(S) {
      fill_strip_row(strip<S>(s, 0), strips.height(s), row, from, width);
    };
    operand == DType::int8       ? as(ByteChunk{})
    : operand == DType::bfloat16 ? as(BFloat16{})
                                 : as(float{});
  }
};

// The first strip reads a block of weights and the others find it in cache, while memory should
// work all the time. So the prefetch runs at 1/passes of a strip's pace, and far enough ahead to
// reach the block's end before the first strip does.
inline Prefetch pace_prefetch(const Matrix& w, int panel, int k, int depth, int passes) {
  const int bytes = depth * kPanel / 8 * w.bits();
  return {w.block<char>(panel, k) + bytes - bytes / passes + kLeadBytes, ceil_div(64, passes)};
}

// Calls run(strip, k, depth, prefetch) over blocks that stay in cache while the strips pass.
template <class Run>
CHITU_INLINE void each_block(const Band& band, const Matrix& w, int panel, int passes,
                             bool followed, Rows sums, const Run& run) {
  for (int k = 0; k < band.depth; k += kBlockDepth) {
    const int depth = std::min(kBlockDepth, band.depth - k);
    Prefetch prefetch = pace_prefetch(w, panel, k, depth, passes);
    for (int s = 0; s < band.strips.count; ++s) {
      if (s > 0 && k + depth == band.depth && !followed) prefetch.step = 0;
      // A tile ends in a burst of stores to rows far apart, which would all miss the cache.
      for (int r = band.strips.first_row(s); r < band.strips.first_row(s + 1) && !k; ++r) {
        __builtin_prefetch(sums[r], 1), __builtin_prefetch(sums[r] + kPanel / 2, 1);
      }
      run(s, k, depth, prefetch);
    }
  }
}

template <class T>
void multiply_plain(const Band& band, const Matrix& w, int panel, bool followed, Rows sums) {
  const Strips& strips = band.strips;
  const int passes = strips.count * (kPanel / tile_columns(strips.height(0)));
  each_block(band, w, panel, passes, followed, sums,
             [&](int s, int k, int depth, Prefetch& prefetch) {
               const auto* strip = band.strip<StripElement<T>>(s, k);
               float* out = sums[strips.first_row(s)];
               multiply<T>(strips.height(s),
                           {strip, w.block<T>(panel, k), depth, out, sums.stride, k > 0}, prefetch);
             });
}

// Unpacks a block of the panel, which every strip then passes. For a few strips the block fits the
// L1 cache. For more it is deep, as they would spend their time loading and storing sums.
template <class P>
void multiply_unpacked(const Band& band, const Matrix& w, int panel, Rows sums) {
  alignas(64) P block[kBlockDepth * kPanel];
  const Strips& strips = band.strips;
  // With few rows the tile waits on its own additions, and the next unpacking fills that time.
  const bool few = strips.rows < 4 && w.dtype != DType::compressed;
  const int most = few ? 64 : strips.rows <= 40 ? 512 / sizeof(P) : kBlockDepth;
  const int pair_bytes = 2 * kPanel / 8 * w.bits();
  const int passes = strips.count * (kPanel / tile_columns(strips.height(0)));
  for (int k = 0; k < band.depth; k += most) {
    const int depth = std::min(most, band.depth - k);
    // Unpacking counts as a pass, and each pass prefetches its share of the next block.
    const char* ahead = w.block<char>(panel, k) + kLeadBytes + (few ? 0 : most / 2 * pair_bytes);
    Prefetch prefetch{ahead, few ? 64 : ceil_div(64, passes + 1)};
    unpack(w, panel, k, depth, block, prefetch);
    prefetch.step = few ? 0 : ceil_div(pair_bytes, passes + 1);
    for (int s = 0; s < strips.count; ++s) {
      float* out = sums[strips.first_row(s)];
      const Tile<P> tile{band.strip<P>(s, k), block, depth, out, sums.stride, k > 0};
      multiply<P, 1>(strips.height(s), tile, prefetch);
    }
  }
}

// Each strip expands the weights for itself, and memory is kept busy all the while.
inline void multiply_compressed(const Band& band, const Matrix& w, int panel, Rows sums) {
  const Strips& strips = band.strips;
  Prefetch prefetch = pace_prefetch(w, panel, 0, band.depth, strips.count);
  for (int s = 0; s < strips.count; ++s) {
    multiply_compressed_strip(strips.height(s), band.strip<StripElement<BFloat16>>(s, 0),
                              w.block<uint8_t>(panel, 0), band.depth,
                              sums.from(strips.first_row(s)), prefetch);
  }
}

// Where bfloat16 has a tile of its own, that one rounds the inputs.
inline bool needs_widening(const Band& band, const Matrix& w) {
  const bool paired = w.dtype == DType::bfloat16 || w.dtype == DType::compressed;
  return kHasPairDot && paired && band.operand != DType::bfloat16;
}

// sums is 32 wide. `followed` says that the matrix's next panel is worth prefetching.
inline void multiply_band(const Band& band, const Matrix& w, int panel, bool followed, Rows sums) {
  const Strips& strips = band.strips;
  if (band.operand == DType::int8) {
    const int passes = strips.count * (kPanel / byte_tile_columns(strips.height(0)));
    each_block(band, w, panel, passes, followed, sums,
               [&](int s, int k, int depth, Prefetch& ahead) {
                 float* out = sums[strips.first_row(s)];
                 multiply_bytes(strips.height(s), band.strip<ByteChunk>(s, k), w, panel, k, depth,
                                out, sums.stride, ahead);
               });
  } else if (w.dtype == DType::compressed && !needs_widening(band, w) &&
             strips.count <= (kHasAmx ? 1 : 2) && strips.height(strips.count - 1) <= kFusedRows) {
    multiply_compressed(band, w, panel, sums);
  } else if (band.operand == DType::bfloat16 && w.bits() < 16) {
    multiply_unpacked<StripElement<BFloat16>>(band, w, panel, sums);
  } else if (w.bits() < 16 || needs_widening(band, w)) {
    multiply_unpacked<float>(band, w, panel, sums);
  } else {
    with_float(w.dtype, [&]<class T>(T) { multiply_plain<T>(band, w, panel, followed, sums); });
  }
}

}  // namespace chitu
