// A row block times one panel of weights, in any format.

#include "gemm/row_block.h"

#include "formats/formats.h"
#include "formats/scales.h"

namespace chitu {
namespace {

// The first row tile reads a block of weights and the others find it in cache, while memory should
// work all the time. So the prefetch runs at 1/passes of a row tile's pace, and far enough ahead to
// reach the block's end before the first row tile does.
Prefetch pace_prefetch(const Matrix& w, int panel, int k, int depth, int passes) {
  const int bytes = depth * kPanel / 8 * w.bits;
  return {w.block<char>(panel, k) + bytes - bytes / passes + kLeadBytes, ceil_div(64, passes)};
}

// A tile ends in a burst of stores to rows far apart, which would all miss the cache.
CHITU_INLINE void prefetch_sums(Rows sums, int rows) {
  for (int r = 0; r < rows; ++r) {
    __builtin_prefetch(sums[r], 1), __builtin_prefetch(sums[r] + kPanel / 2, 1);
  }
}

// Calls run(tile, k, depth, prefetch) over blocks that stay in cache while the row tiles pass.
template <class Run>
CHITU_INLINE void each_block(const RowBlock& row_block, const Matrix& w, int panel, int passes,
                             bool followed, Rows sums, const Run& run) {
  for (int k = 0; k < row_block.depth; k += kBlockDepth) {
    const int depth = std::min(kBlockDepth, row_block.depth - k);
    Prefetch prefetch = pace_prefetch(w, panel, k, depth, passes);
    for (int s = 0; s < row_block.tiles.count; ++s) {
      if (s > 0 && k + depth == row_block.depth && !followed) prefetch.step = 0;
      if (k == 0) prefetch_sums(sums.from(row_block.tiles.first_row(s)), row_block.tiles.height(s));
      run(s, k, depth, prefetch);
    }
  }
}

template <class T>
void multiply_plain(const RowBlock& row_block, const Matrix& w, int panel, bool followed,
                    Rows sums) {
  const RowTiles& tiles = row_block.tiles;
  const int passes = tiles.count * (kPanel / tile_columns(tiles.height(0)));
  each_block(row_block, w, panel, passes, followed, sums,
             [&](int s, int k, int depth, Prefetch& prefetch) {
               const auto* packed = row_block.packed<PackedElement<T>>(s, k);
               float* out = sums[tiles.first_row(s)];
               multiply_tile<T>(tiles.height(s),
                                {packed, w.block<T>(panel, k), depth, out, sums.stride, k > 0},
                                prefetch);
             });
}

constexpr int kFloat8Rows = kIsNarrow ? 1 : 3;  // at most, that unpack FP8 as they multiply it

// It has the bits of unpacking first, but the weights stay in registers.
template <class P, int kRows>
void multiply_float8(const P* packed, const Matrix& w, int panel, Rows out) {
  const Scales scales = w.scales_of(panel);
  const E4M3 format(scales);
  const uint32_t* words = w.block<uint32_t>(panel, 0);
  Prefetch ahead{w.block<char>(panel, 0) + kLeadBytes, 64};
  Floats sums[kRows][kPanel / kLanes] = {};
  for (int k = 0, depth = w.depth(); k < depth; k += kChunk, packed += kRows * kChunk) {
    Affine affines[kPanel / kLanes];
    CHITU_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      affines[c / kLanes] = simple_affine(scales, scales.group_of[k], c);
    }
    _Pragma("GCC unroll 1") for (int i = 0; i < kChunk; i += 4, words += kPanel) {
      alignas(64) P quad[4 * kPanel];
      ahead.fetch<2>();
      CHITU_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
        unpack_quad(format, words + c, 0, quad + panel_offset<P>(0, c),
                    [&](int) { return affines[c / kLanes]; });
      }
      accumulate<P>(sums, packed + i, quad);
      accumulate<P>(sums, packed + i + 2, quad + 2 * kPanel);
    }
  }
  each_sum(sums, [&](Floats& sum, int r, int c) { store(out[r] + c, sum); });
}

// Unpacks a block of the panel, which every row tile then passes. For a few row tiles the block
// fits the L1 cache. For more it is deep, as they would spend their time loading and storing sums.
template <class P>
void multiply_unpacked(const RowBlock& row_block, const Matrix& w, int panel, Rows sums) {
  alignas(64) P block[kBlockDepth * kPanel];
  const RowTiles& tiles = row_block.tiles;
  if (w.bits <= 8) prefetch_next_scales(w, panel, 0, 1).fetch_lines(1);
  if constexpr (!kPaired<P> || !kHasAmx) {  // AMX adds in another order
    if (w.dtype == E4M3::kDType && tiles.rows <= kFloat8Rows && w.scales.run == kChunk &&
        is_simple(w.scales)) {
      return with_constant<kFloat8Rows>(tiles.rows, [&]<int kRows>() {
        multiply_float8<P, kRows>(row_block.packed<P>(0, 0), w, panel, sums);
      });
    }
  }
  // With few rows the tile waits on its own additions, and the next unpacking fills that time.
  const bool few = tiles.rows < 4 && w.dtype != DType::compressed;
  const int most = few ? 64 : tiles.rows <= 40 ? 512 / sizeof(P) : kBlockDepth;
  const int pair_bytes = 2 * kPanel / 8 * w.bits;
  const int passes = tiles.count * (kPanel / tile_columns(tiles.height(0)));
  for (int k = 0; k < row_block.depth; k += most) {
    const int depth = std::min(most, row_block.depth - k);
    // Unpacking counts as a pass, and each pass prefetches its share of the next block.
    const char* ahead = w.block<char>(panel, k) + kLeadBytes + (few ? 0 : most / 2 * pair_bytes);
    Prefetch prefetch{ahead, few ? 64 : ceil_div(64, passes + 1)};
    unpack_as_stored(w, panel, k, depth, block, prefetch);
    prefetch.step = few ? 0 : ceil_div(pair_bytes, passes + 1);
    for (int s = 0; s < tiles.count; ++s) {
      float* out = sums[tiles.first_row(s)];
      const Tile<P> tile{row_block.packed<P>(s, k), block, depth, out, sums.stride, k > 0};
      multiply_tile<P, 1>(tiles.height(s), tile, prefetch);
    }
  }
}

// Each row tile expands the weights for itself, and memory is kept busy all the while.
void multiply_compressed(const RowBlock& row_block, const Matrix& w, int panel, Rows sums) {
  const RowTiles& tiles = row_block.tiles;
  const int most = tiles.count > 2 ? 2 * kBlockDepth : row_block.depth;
  // With more rows, a core has no time to spare for catching up after a slow read.
  const int extra_lead = tiles.rows >= 4 && !kHasAmx ? kLeadBytes : 0;
  for (int k = 0; k < row_block.depth; k += most) {
    const int depth = std::min(most, row_block.depth - k);
    const Expander weights(w.block<uint8_t>(panel, 0), row_block.depth, k);
    Prefetch prefetch = pace_prefetch(w, panel, k, depth, tiles.count);
    prefetch.at += extra_lead;
    for (int s = 0; s < tiles.count; ++s) {
      const Rows out = sums.from(tiles.first_row(s));
      if (k == 0) prefetch_sums(out, tiles.height(s));
      const auto* packed = row_block.packed<PackedElement<BFloat16>>(s, k);
      multiply_compressed_tile(tiles.height(s), {packed, weights, depth, out, k > 0}, prefetch);
    }
  }
}

}  // namespace

void multiply_panel(const RowBlock& row_block, const Matrix& w, int panel, bool followed,
                    Rows sums) {
  const RowTiles& tiles = row_block.tiles;
  if (row_block.operand.dtype == DType::int8) {
    multiply_integer_panel(row_block, w, panel, sums);
  } else if (w.dtype == DType::compressed && !needs_widening(row_block, w) &&
             tiles.count <= kFusedTiles && tiles.height(tiles.count - 1) <= kFusedRows) {
    multiply_compressed(row_block, w, panel, sums);
  } else if (row_block.operand.dtype == DType::bfloat16 && w.bits < 16) {
    multiply_unpacked<PackedElement<BFloat16>>(row_block, w, panel, sums);
  } else if (w.bits < 16 || needs_widening(row_block, w)) {
    multiply_unpacked<float>(row_block, w, panel, sums);
  } else {
    with_float(w.dtype,
               [&]<class T>(T) { multiply_plain<T>(row_block, w, panel, followed, sums); });
  }
}

}  // namespace chitu
