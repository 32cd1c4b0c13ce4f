// The tile that expands compressed weights as it multiplies them.
#pragma once

#include "formats/compressed.h"
#include "gemm/tile.h"

namespace chitu {

// The most rows whose sums, for a whole panel, leave registers to expand it in.
constexpr int kFusedRows = kHasAmx       ? kPackedRows<BFloat16>
                           : kIsNarrow   ? 2
                           : kHasPairDot ? 12
                                         : std::min(10, kTileRows * 2 * kLanes / kPanel);

// The most row tiles that each expand the weights for themselves. More share one plain copy. Beside
// dot products of pairs the expanding is nearly free, while a copy is made with no products to hide
// it.
constexpr int kFusedTiles = kHasAmx ? 1 : kHasPairDot && !kIsNarrow ? 12 : 2;

struct CompressedTile {
  const PackedElement<BFloat16>* packed;
  const Expander& weights;
  int depth;
  Rows sums;
  bool resume;  // add to the sums, rather than start from zero
};

// Advances the sums by one group.
template <int kRows>
CHITU_INLINE void accumulate_group(Floats (&sums)[kRows][kPanel / kLanes],
                                   const PackedElement<BFloat16>* packed, Expander& weights) {
  alignas(64) BFloat16 group[kGroupWeights];  // the compiler keeps it in registers
  if constexpr (kIsNarrow) {                  // but here they hold only a piece of it at a time
    weights.expand(group, [&](int k, int column) __attribute__((always_inline)) {
      Floats piece[kRows][2];
      each_sum(piece, [&](Floats& sum, int r, int c) { sum = sums[r][(column + c) / kLanes]; });
      accumulate<BFloat16>(piece, packed + k, group + panel_offset<BFloat16>(k, column));
      each_sum(piece, [&](Floats& sum, int r, int c) { sums[r][(column + c) / kLanes] = sum; });
    });
  } else {
    weights.expand(group);
    accumulate<BFloat16>(sums, packed, group);
    accumulate<BFloat16>(sums, packed + 2, group + 2 * kPanel);
  }
}

// One row tile times a block of a panel, which goes from memory to the sums without a stop.
template <int kRows>
[[gnu::noinline]] void multiply_compressed_rows(const CompressedTile& tile, Prefetch& prefetch) {
  Prefetch ahead = prefetch;
  Expander weights = tile.weights;
  const auto* packed = tile.packed;
  const Rows out = tile.sums;
  Floats sums[kRows][kPanel / kLanes];
  each_sum(sums,
           [&](Floats& sum, int r, int c) { sum = tile.resume ? load(out[r] + c) : Floats{}; });
  for (int left = tile.depth; left > 0; left -= kChunk, packed += kRows * kChunk) {
    weights.begin_chunk();
    // Tall tiles are a prompt's, whose rows may outgrow the L2 cache. This is four chunks ahead.
    if constexpr (kRows > 8 && kHasPairDot) {
      CHITU_UNROLL for (int r = 0; r < kRows; ++r)
          __builtin_prefetch(packed + (4 * kRows + r) * kChunk);
    }
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += kGroupDepth) {
      ahead.fetch<kGroupBytes / 64>();
      accumulate_group(sums, packed + k, weights);
    }
  }
  each_sum(sums, [&](Floats& sum, int r, int c) { store(out[r] + c, sum); });
  prefetch = ahead;
}

// The same on AMX, which reads only from memory and waits for what was just stored there. So the
// expanding keeps a chunk ahead.
inline void multiply_compressed_on_amx(int rows, const CompressedTile& tile, Prefetch& prefetch) {
  with_amx_sums(rows, [&](auto sums) {
    alignas(64) BFloat16 chunks[2][kChunk * kPanel];
    Prefetch ahead = prefetch;
    Expander weights = tile.weights;
    const auto* packed = tile.packed;
    const Rows out = tile.sums;
    tile.resume ? sums.load(out.data, out.stride) : sums.clear();
    for (int i = 0, count = tile.depth / kChunk; i <= count; ++i) {
      if (i < count) weights.begin_chunk();
      for (int k = 0; k < kChunk && i < count; k += kGroupDepth) {
        ahead.fetch<kGroupBytes / 64>();
        weights.expand(chunks[i % 2] + k * kPanel);
      }
      if (i > 0) sums.add(packed + (i - 1) * kChunk * rows, chunks[(i - 1) % 2]);
    }
    sums.store(out.data, out.stride);
    prefetch = ahead;
  });
}

template <int kMostRows = kFusedRows>  // a template, so that AMX compiles no vector tiles
CHITU_INLINE void multiply_compressed_tile(int rows, const CompressedTile& tile,
                                           Prefetch& prefetch) {
  if constexpr (kHasAmx) {
    multiply_compressed_on_amx(rows, tile, prefetch);
  } else {
    with_constant<kMostRows>(rows,
                             [&]<int kRows>() { multiply_compressed_rows<kRows>(tile, prefetch); });
  }
}

}  // namespace chitu
