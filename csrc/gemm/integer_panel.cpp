// A row block in int8 times one panel of low-bit codes.

#include "gemm/row_block.h"

namespace chitu {
namespace {

constexpr int kUnpackTiles = 4;  // the fewest row tiles that a copy of the codes in bytes pays for

template <class Codes>
void unpack_bytes(const Matrix& w, const uint32_t* chunk, int depth, uint32_t* to) {
  const Codes codes(w.byte_levels);
  for (; depth > 0; depth -= kChunk, chunk += Codes::kStoredBits * kPanel, to += kQuads * kPanel) {
    for (int column = 0; column < kPanel; column += kLanes) {
      Words quads[kQuads];
      CHITU_UNROLL for (int q = 0; q < kQuads; ++q) quads[q] = codes.quad(chunk + column, q);
      if constexpr (kHasByteMatrices) {  // as ZippedBytes
        CHITU_UNROLL for (int q = 0; q < kQuads; q += 2) {
          const auto [first, second] = interleave(quads[q], quads[q + 1]);
          quads[q] = first, quads[q + 1] = second;
        }
      }
      CHITU_UNROLL for (int q = 0; q < kQuads; ++q) store_bytes(to + q * kPanel + column, quads[q]);
    }
  }
}

// The row tiles pass over blocks that stay in cache, and read their codes as Read.
template <class Codes, class Read, bool kOnAmx = false>
void multiply_blocks(const RowBlock& row_block, const Matrix& w, int panel, Rows sums) {
  constexpr bool kUnpacks = !std::is_same_v<Codes, Read>;
  RunScales scales[kBlockDepth / Codes::kRun];
  alignas(64) uint32_t bytes[kUnpacks ? kBlockDepth / 4 * kPanel : 1];
  // Between blocks the sums wait here: their own rows are far apart, and share few cache sets.
  alignas(64) float waiting[kBlockRows * kPanel];
  const RowTiles& tiles = row_block.tiles;
  const int passes =
      tiles.count * (kPanel / (kOnAmx ? kLanes : integer_tile_columns(tiles.height(0))));
  // Memory should work all the time, so every step asks for its share of what comes next.
  const int fetches = kChunk / Codes::kRun * kScaleFetches * (1 + has_offsets(w.scales)) +
                      passes * 2 * Read::kStoredBits;  // for each chunk
  const int chunks = row_block.depth / kChunk,
            chunk_bytes = w.panel_stride / chunks;  // with scales
  const int block_bytes = std::min(chunks, kBlockDepth / kChunk) * chunk_bytes;
  const int lead = kLeadBytes + block_bytes - (kUnpacks ? 0 : block_bytes / passes);
  for (int k = 0; k < row_block.depth; k += kBlockDepth) {
    const int depth = std::min(kBlockDepth, row_block.depth - k);
    const bool is_last = k + depth == row_block.depth;
    const uint32_t* codes = w.block<uint32_t>(panel, k);
    Prefetch prefetch{w.block<char>(panel, 0) + k / kChunk * chunk_bytes + lead,
                      ceil_div(chunk_bytes, fetches)};
    unpack_scales(w, panel, k, depth, Codes::kRun, scales, prefetch);
    if constexpr (kUnpacks) unpack_bytes<Codes>(w, codes, depth, bytes), codes = bytes;
    for (int s = 0; s < tiles.count; ++s) {
      const int first = tiles.first_row(s), height = tiles.height(s);
      float* const own = waiting + first * kPanel;
      const Rows out = is_last ? sums.from(first) : Rows{own, kPanel, kPanel};
      for (int r = 0; r < height && is_last; ++r) {  // or the stores would all miss at once
        __builtin_prefetch(out[r], 1, 2), __builtin_prefetch(out[r] + kPanel / 2, 1, 2);
      }
      const IntegerTile tile{
          row_block.packed<char>(s, k), codes, scales, depth, k ? own : nullptr, out};
      if constexpr (kOnAmx) {
        multiply_integer_tile_on_amx<Read::kRun>(height, w, tile, prefetch);
      } else {
        multiply_integer_tile<Read>(height, w, tile, prefetch);
      }
    }
  }
}

}  // namespace

void multiply_integer_panel(const RowBlock& row_block, const Matrix& w, int panel, Rows sums) {
  with_byte_codes(w, [&]<class Codes>() {
    if constexpr (kHasAmx) {
      using Bytes = PlainBytes<Codes::kBits, 8, Codes::kRun>;
      if (row_block.tiles.max_height == kAmxRows)
        return multiply_blocks<Codes, Bytes, true>(row_block, w, panel, sums);
    }
    if (row_block.tiles.count < kUnpackTiles)
      return multiply_blocks<Codes, Codes>(row_block, w, panel, sums);
    using Copy =
        std::conditional_t<kHasByteMatrices, ZippedBytes<Codes::kRun>, typename Codes::Unpacked>;
    multiply_blocks<Codes, Copy>(row_block, w, panel, sums);
  });
}

}  // namespace chitu
