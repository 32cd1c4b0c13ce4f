// A block of rows, packed into row tiles, and its products with panels of weights.
#pragma once

#include "gemm/compressed_tile.h"
#include "gemm/integer_tile.h"

namespace chitu {

// How a matrix's inputs are packed on this processor.
struct Operand {
  DType dtype;                     // that they are rounded to
  int run = 0, shift = 0;          // of Int8Chunks
  bool on_amx = false;             // where they are many
  bool compressed = false;         // the weights are, and the row tiles may expand them
  const int32_t* order = nullptr;  // the matrix's

  bool operator==(const Operand&) const = default;

  int64_t row_bytes(int depth) const {
    if (dtype != DType::int8) return depth * (dtype == DType::bfloat16 ? 2 : 4);
    return depth / kChunk * (run == kChunk ? sizeof(Int8Chunk<32>) : sizeof(Int8Chunk<16>));
  }
};

inline Operand operand_of(const Matrix& w) {
  const bool narrow = w.coarsest != DType::float32 && w.dtype != DType::float16;
  const bool paired = kHasPairDot && narrow && w.dtype != DType::float32;
  Operand operand{paired ? DType::bfloat16 : DType::float32};
  operand.compressed = paired && w.dtype == DType::compressed;
  if (w.coarsest == DType::int8) {
    with_byte_codes(w, [&]<class Codes>() {
      operand = {DType::int8, Codes::kRun, ByteDot<Codes::kBits>::kBias - w.byte_levels.zero,
                 kHasAmx && w.byte_levels.on_amx};
    });
  }
  operand.order = w.order;
  return operand;
}

constexpr int kBlockRows = 336;    // at most
constexpr int kBlockDepth = 1024;  // of weights that stay in the L2 cache while the row tiles pass

struct RowBlock {
  Operand operand;
  int depth;
  RowTiles tiles;
  char* data = nullptr;

  RowBlock(Operand operand, int depth, int rows)
      : operand(operand), depth(depth), tiles{rows, max_height(operand, rows)} {}

  // Row tiles that each expand compressed weights beat fewer that are too tall to.
  static int max_height(Operand operand, int rows) {
    if (operand.dtype == DType::int8) {
      return operand.on_amx && rows >= 2 * kIntegerTileRows ? kAmxRows : kIntegerTileRows;
    }
    if (operand.dtype == DType::bfloat16 && kHasAmx) return kPackedRows<BFloat16>;
    if (operand.compressed && rows <= kFusedTiles * kFusedRows) return kFusedRows;
    return kLanes == 16 && rows <= kTileRows ? kFusedRows : kTileRows;
  }

  // Row tile number s, from depth k on.
  template <class S>
  S* packed(int s, int k) const {
    return reinterpret_cast<S*>(data + tiles.first_row(s) * operand.row_bytes(depth) +
                                tiles.height(s) * operand.row_bytes(k));
  }

  void fill(int s, int row, const float* from, int width) const {
    const auto as = [&]<class S>(S) {
      PackedRows<S>{packed<S>(s, 0), tiles.height(s)}.fill(row, from, width);
    };
    const auto as_int8 = [&]<class Chunk>(Chunk* to) {
      constexpr int kMost = kLanes * kChunk;
      const int height = tiles.height(s);
      for (to += row; width >= kMost; width -= kMost, from += kMost, to += kLanes * height) {
        round_to_int8(from, kMost, operand.shift, to, height);
      }
      if (width) round_to_int8(from, width, operand.shift, to, height);
    };
    if (operand.dtype != DType::int8)
      return operand.dtype == DType::bfloat16 ? as(BFloat16{}) : as(float{});
    operand.run == kChunk ? as_int8(packed<Int8Chunk<32>>(s, 0))
                          : as_int8(packed<Int8Chunk<16>>(s, 0));
  }
};

// Where bfloat16 has a tile of its own, that one rounds the inputs.
inline bool needs_widening(const RowBlock& row_block, const Matrix& w) {
  const bool paired = w.dtype == DType::bfloat16 || w.dtype == DType::compressed;
  return kHasPairDot && paired && row_block.operand.dtype != DType::bfloat16;
}

// Covers the scales of the panel after this one in so many steps, starting from step `first`.
inline Prefetch prefetch_next_scales(const Matrix& w, int panel, int first, int steps) {
  const int64_t step = ceil_div(w.scale_bytes(), steps);
  return {w.block<char>(panel, w.depth()) + first * step, step};
}

// sums is 32 wide. `followed` says that the matrix's next panel is worth prefetching.
void multiply_panel(const RowBlock& row_block, const Matrix& w, int panel, bool followed,
                    Rows sums);

void multiply_integer_panel(const RowBlock& row_block, const Matrix& w, int panel, Rows sums);

constexpr int kMultiPanelRows = 3;  // at most

// The panels first, first + gap, and so on. Their sums are [count][rows][32].
struct MultiPanel {
  int first, gap, count;

  int panel(int p) const { return first + p * gap; }
};

inline bool suits_multi_panel(const RowBlock& row_block, const Matrix& w) {
  if (row_block.operand.dtype == DType::int8) return row_block.tiles.rows == 1;
  return row_block.tiles.rows <= kMultiPanelRows && w.bits >= 12 && !needs_widening(row_block, w);
}

void multiply_panels(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out);

}  // namespace chitu
