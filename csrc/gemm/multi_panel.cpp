// A few rows times several panels at once. Reading the weights is then all that takes time, and a
// core reads several distant runs of memory faster than one: by a fifth on Zen 3, and a sixth on
// Skylake.

#include "gemm/row_block.h"

namespace chitu {
namespace {

constexpr int kPrefetchBytes = kLanes * 64;

template <int kBytes>
CHITU_INLINE void prefetch_ahead(const void* weights) {
  CHITU_UNROLL for (int line = 0; line < kBytes; line += 64) {
    __builtin_prefetch(static_cast<const char*>(weights) + kPrefetchBytes + line);
  }
}

template <class T, int kRows>
void multiply_plain(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out) {
  constexpr int kVectors = tile_columns(kRows) / kLanes;
  constexpr int kTurn = kRows == 1 ? 2 : 8;  // depth, of one panel before the next
  const auto* packed = row_block.packed<PackedElement<T>>(0, 0);
  const T* first = w.block<T>(panels.first, 0);
  const int64_t gap = int64_t(panels.gap) * row_block.depth * kPanel;
  for (int k = 0; k < row_block.depth; k += kTurn) {
    for (int p = 0; p < panels.count; ++p) {
      const T* panel = first + p * gap + k * kPanel;
      prefetch_ahead<kTurn * kPanel * sizeof(T)>(panel);
      CHITU_UNROLL for (int column = 0; column < kPanel; column += tile_columns(kRows)) {
        float* const at = out + p * kRows * kPanel + column;
        Floats sums[kRows][kVectors];
        each_sum(sums, [&](Floats& sum, int r, int c) { sum = load(at + r * kPanel + c); });
        CHITU_UNROLL for (int i = 0; i < kTurn; i += 2) {
          accumulate<T>(sums, packed + packed_offset(kRows, 0, k) + i,
                        panel + panel_offset<T>(i, column));
        }
        each_sum(sums, [&](Floats& sum, int r, int c) { store(at + r * kPanel + c, sum); });
      }
    }
  }
}

template <int kRows>
void multiply_compressed(const RowBlock& row_block, const Matrix& w, MultiPanel panels,
                         float* out) {
  constexpr int kTurn = kRows < 3 ? 8 : 16;
  const auto* packed = row_block.packed<PackedElement<BFloat16>>(0, 0);
  Expander all[kMaxPanels];
  for (int p = 0; p < panels.count; ++p) {
    all[p] = {w.block<uint8_t>(panels.panel(p), 0), row_block.depth, 0};
  }
  for (int k = 0; k < row_block.depth; k += kTurn) {
    for (int p = 0; p < panels.count; ++p) {
      Expander weights = all[p];
      if (k % kChunk == 0) weights.begin_chunk();
      float* const at = out + p * kRows * kPanel;
      Floats sums[kRows][kPanel / kLanes];
      each_sum(sums, [&](Floats& sum, int r, int c) { sum = load(at + r * kPanel + c); });
      _Pragma("GCC unroll 2") for (int i = 0; i < kTurn; i += kGroupDepth) {
        prefetch_ahead<kGroupBytes>(weights.position());
        accumulate_group(sums, packed + packed_offset(kRows, 0, k) + i, weights);
      }
      each_sum(sums, [&](Floats& sum, int r, int c) { store(at + r * kPanel + c, sum); });
      all[p] = weights;
    }
  }
}

// For one row. With more, the arithmetic is what takes time.
template <int kCount>
void multiply_int8(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out) {
  const Int8Chunk* packed = row_block.packed<Int8Chunk>(0, 0);
  const uint32_t* words = w.block<uint32_t>(panels.first, 0);
  const int64_t panel = w.scales.groups * kPanel, gap = panels.gap * panel;  // in scales
  const BFloat16* scales = static_cast<const BFloat16*>(w.scales.data) + panels.first * panel;
  for (int left = row_block.depth; left > 0; left -= kChunk, ++packed, scales += kPanel) {
    Ints dots[kCount][kPanel / kLanes];
    each_sum(dots, [&](Ints& dot, int, int) { dot = packed->correction + Ints{}; });
    for (int s = 0; s < kCount; ++s) __builtin_prefetch(scales + s * gap + 2 * kPanel);
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += 4, words += kPanel) {
      const auto words_of = [&](int s) { return words + s * gap * (kChunk / 4); };
      const Words x = load_bytes<uint32_t>(packed->values + k) + Words{};
      CHITU_UNROLL for (int s = 0; s < kCount; ++s) prefetch_ahead<4 * kPanel>(words_of(s));
      each_sum(dots, [&](Ints& dot, int s, int c) {
        dot = byte_dot_add(load_bytes<Words>(words_of(s) + c), x, dot);
      });
    }
    each_sum(dots, [&](Ints& dot, int s, int c) {
      const Floats scale = load(scales + s * gap + c) * packed->scale;
      float* sum = out + s * kPanel + c;
      store(sum, multiply_add(__builtin_convertvector(dot, Floats), scale, load(sum)));
    });
  }
}

}  // namespace

void multiply_panels(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out) {
  if constexpr (kMaxPanels > 1) {
    std::fill_n(out, panels.count * row_block.tiles.rows * kPanel, 0.0f);
    if (row_block.operand == DType::int8) {
      return with_constant<kMaxPanels>(
          panels.count, [&]<int kCount>() { multiply_int8<kCount>(row_block, w, panels, out); });
    }
    with_constant<kMultiPanelRows>(row_block.tiles.rows, [&]<int kRows>() {
      if (w.dtype == DType::compressed)
        return multiply_compressed<kRows>(row_block, w, panels, out);
      with_float(w.dtype, [&]<class T>(T) { multiply_plain<T, kRows>(row_block, w, panels, out); });
    });
  }
}

}  // namespace chitu
