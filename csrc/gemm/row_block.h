// A block of rows, packed into row tiles, and its products with panels of weights.
#pragma once

#include "gemm/compressed_tile.h"
#include "gemm/integer_tile.h"

namespace chitu {

// What a matrix's inputs are rounded to on this processor.
inline DType operand_of(const Matrix& w) {
  if (w.coarsest == DType::int8) return DType::int8;
  const bool narrow = w.coarsest != DType::float32 && w.dtype != DType::float16;
  return kHasPairDot && narrow && w.dtype != DType::float32 ? DType::bfloat16 : DType::float32;
}

constexpr int kBlockRows = 336;    // at most
constexpr int kBlockDepth = 1024;  // of weights that stay in the L2 cache while the row tiles pass

struct RowBlock {
  DType operand;  // what the rows are packed as
  int depth;
  RowTiles tiles;
  char* data = nullptr;

  RowBlock(DType operand, int depth, int rows)
      : operand(operand), depth(depth), tiles{rows, max_height(operand, rows)} {}

  // Two row tiles that each expand compressed weights beat one that is too tall to.
  static int max_height(DType operand, int rows) {
    if (operand == DType::int8) return kIntegerTileRows;
    if (operand == DType::bfloat16 && kHasAmx) return kPackedRows<BFloat16>;
    return kLanes == 16 && rows <= kTileRows ? kFusedRows : kTileRows;
  }

  static int64_t row_bytes(DType operand, int depth) {
    if (operand == DType::int8) return depth / kChunk * sizeof(Int8Chunk);
    return depth * (operand == DType::bfloat16 ? 2 : 4);
  }

  // Row tile number s, from depth k on.
  template <class S>
  S* packed(int s, int k) const {
    return reinterpret_cast<S*>(data + tiles.first_row(s) * row_bytes(operand, depth) +
                                tiles.height(s) * row_bytes(operand, k));
  }

  void fill(int s, int row, const float* from, int width) const {
    const auto as = [&]<class S>(S) {
      PackedRows<S>{packed<S>(s, 0), tiles.height(s)}.fill(row, from, width);
    };
    operand == DType::int8       ? as(Int8Chunk{})
    : operand == DType::bfloat16 ? as(BFloat16{})
                                 : as(float{});
  }
};

// Where bfloat16 has a tile of its own, that one rounds the inputs.
inline bool needs_widening(const RowBlock& row_block, const Matrix& w) {
  const bool paired = w.dtype == DType::bfloat16 || w.dtype == DType::compressed;
  return kHasPairDot && paired && row_block.operand != DType::bfloat16;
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
  if (row_block.operand == DType::int8) return row_block.tiles.rows == 1;
  return row_block.tiles.rows <= kMultiPanelRows && w.bits >= 12 && !needs_widening(row_block, w);
}

void multiply_panels(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out);

}  // namespace chitu
