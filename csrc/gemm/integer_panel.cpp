// A row block in int8 times one panel of low-bit codes.

#include "gemm/row_block.h"

namespace chitu {
namespace {

constexpr int kFewDepth = 256, kManyDepth = 512, kLead = 4096, kUnpackTiles = 3;
constexpr int kMostDepth = 1024;

template <class Codes>
void unpack_bytes(const Matrix& w, const uint32_t* chunk, int depth, uint32_t* to) {
  const Codes codes(w.byte_levels);
  for (; depth > 0; depth -= kChunk, chunk += Codes::kStoredBits * kPanel, to += kQuads * kPanel) {
    for (int column = 0; column < kPanel; column += kLanes) {
      Words quads[kQuads];
      CHITU_UNROLL for (int q = 0; q < kQuads; ++q) quads[q] = codes.quad(chunk + column, q);
      CHITU_UNROLL for (int q = 0; q < kQuads; ++q) store_bytes(to + q * kPanel + column, quads[q]);
    }
  }
}

// The row tiles pass over blocks that stay in the L1 cache, and read their codes as Read.
template <class Codes, class Read>
void multiply_blocks(const RowBlock& row_block, const Matrix& w, int panel, Rows sums) {
  constexpr bool kUnpacks = !std::is_same_v<Codes, Read>;
  RunScales scales[kMostDepth / Codes::kRun];
  alignas(64) uint32_t bytes[kUnpacks ? kMostDepth / 4 * kPanel : 1];
  const RowTiles& tiles = row_block.tiles;
  const int passes = tiles.count * (kPanel / integer_tile_columns(tiles.height(0)));
  const int most = tiles.count == 1 ? kFewDepth : kManyDepth;
  for (int k = 0; k < row_block.depth; k += most) {
    const int depth = std::min(most, row_block.depth - k);
    const uint32_t* codes = w.block<uint32_t>(panel, k);
    // Memory should work all the time, so each pass asks for its share of what comes next.
    const int size = depth * kPanel / 8 * w.bits;
    Prefetch prefetch{w.block<char>(panel, k) + size - (kUnpacks ? 0 : size / passes) + kLead,
                      ceil_div(64 * Codes::kStoredBits, passes * Read::kStoredBits)};
    unpack_scales(w, panel, k, depth, Codes::kRun, scales);
    if constexpr (kUnpacks) unpack_bytes<Codes>(w, codes, depth, bytes), codes = bytes;
    for (int s = 0, first = 0; s < tiles.count; ++s) {
      const int height = tiles.first_row(s + 1) - first;
      // A tile ends in a burst of stores to rows far apart, which would all miss the cache.
      for (int r = first; r < first + height && !k; ++r) {
        __builtin_prefetch(sums[r], 1), __builtin_prefetch(sums[r] + kPanel / 2, 1);
      }
      const IntegerTile tile{
          row_block.packed<Int8Chunk>(s, k), codes, scales, depth, sums.from(first), k > 0};
      multiply_integer_tile<Read>(height, w, tile, prefetch);
      first += height;
    }
  }
}

}  // namespace

void multiply_integer_panel(const RowBlock& row_block, const Matrix& w, int panel, Rows sums) {
  with_byte_codes(w, [&]<class Codes>() {
    if (row_block.tiles.count < kUnpackTiles)
      return multiply_blocks<Codes, Codes>(row_block, w, panel, sums);
    multiply_blocks<Codes, typename Codes::Unpacked>(row_block, w, panel, sums);
  });
}

}  // namespace chitu
