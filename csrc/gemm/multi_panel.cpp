// A few rows times several panels at once. Reading the weights is then all that takes time, and a
// core reads several distant runs of memory faster than one: by a fifth on Zen 3, and a sixth on
// Skylake.

#include "gemm/row_block.h"

namespace chitu {
namespace {

// The panels take turns of kBytes, but memory is quickest when they alternate line by line: by a
// tenth or more, on Zen 3. So a panel's turn prefetches a part of what comes next in every panel.
template <int kBytes>
class TurnPrefetch {
 public:
  TurnPrefetch(const Matrix& w, MultiPanel panels) {
    const int64_t gap = panels.gap * w.panel_stride;
    for (int n = 0, line = 0; line < kLines; ++line) {
      for (int p = 0; p < panels.count; ++p, ++n) {
        offsets_[n] = (p - n / kLines) * gap + kLead + line * 64;
      }
    }
  }

  // What panel p's turn calls once for each of its lines, which begin at `weights`.
  CHITU_INLINE auto turn(int p, const void* weights) const {
    return [from = static_cast<const char*>(weights), offset = offsets_ + p * kLines]() mutable {
      __builtin_prefetch(from + *offset++);
    };
  }

 private:
  static constexpr int kLines = kBytes / 64;
  // With less, a turn would ask for some of its own lines too late. More was slower, on Zen 3.
  static constexpr int kLead = std::max(kBytes * 3 / 4, kLanes * 48);

  int64_t offsets_[kMaxPanels * kLines];
};

template <class T, int kRows>
void multiply_plain(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out) {
  constexpr int kVectors = tile_columns(kRows) / kLanes;
  constexpr int kTurn = kRows == 1 ? 2 : 8;  // depth, of one panel before the next
  const auto* packed = row_block.packed<PackedElement<T>>(0, 0);
  constexpr int kBytes = kTurn * kPanel * sizeof(T);
  const TurnPrefetch<kBytes> prefetch(w, panels);
  const T* first = w.block<T>(panels.first, 0);
  const int64_t gap = int64_t(panels.gap) * row_block.depth * kPanel;
  for (int k = 0; k < row_block.depth; k += kTurn) {
    for (int p = 0; p < panels.count; ++p) {
      const T* panel = first + p * gap + k * kPanel;
      auto fetch = prefetch.turn(p, panel);
      CHITU_UNROLL for (int i = 0; i < kBytes; i += 64) fetch();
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
  const TurnPrefetch<kTurn / kGroupDepth * kGroupBytes> prefetch(w, panels);
  Expander all[kMaxPanels];
  for (int p = 0; p < panels.count; ++p) {
    all[p] = {w.block<uint8_t>(panels.panel(p), 0), row_block.depth, 0};
  }
  for (int k = 0; k < row_block.depth; k += kTurn) {
    for (int p = 0; p < panels.count; ++p) {
      Expander weights = all[p];
      auto fetch = prefetch.turn(p, weights.position());
      if (k % kChunk == 0) weights.begin_chunk();
      float* const at = out + p * kRows * kPanel;
      Floats sums[kRows][kPanel / kLanes];
      each_sum(sums, [&](Floats& sum, int r, int c) { sum = load(at + r * kPanel + c); });
      _Pragma("GCC unroll 2") for (int i = 0; i < kTurn; i += kGroupDepth) {
        CHITU_UNROLL for (int line = 0; line < kGroupBytes; line += 64) fetch();
        accumulate_group(sums, packed + packed_offset(kRows, 0, k) + i, weights);
      }
      each_sum(sums, [&](Floats& sum, int r, int c) { store(at + r * kPanel + c, sum); });
      all[p] = weights;
    }
  }
}

// For one row. With more, the arithmetic is what takes time.
template <class Codes>
void multiply_integers(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out) {
  using Product = IntegerProduct<Codes>;
  const int fetches = kScaleFetches * (1 + has_offsets(w.scales));  // for each run
  const Product product(w);
  const TurnPrefetch<4 * Product::kWords> prefetch(w, panels);
  const auto* x = row_block.packed<typename Product::Input>(0, 0);
  RunScales scales[kMaxPanels][kScaleDepth / Codes::kRun];
  for (int from = 0; from < row_block.depth; from += kScaleDepth) {
    const int depth = std::min(kScaleDepth, row_block.depth - from);
    for (int p = 0; p < panels.count; ++p) {
      Prefetch next = prefetch_next_scales(w, panels.panel(p), from / Codes::kRun * fetches,
                                           row_block.depth / Codes::kRun * fetches);
      unpack_scales(w, panels.panel(p), from, depth, Codes::kRun, scales[p], next);
    }
    for (int k = 0; k < depth; k += kChunk, ++x) {
      _Pragma("GCC unroll 1") for (int p = 0; p < panels.count; ++p) {
        const uint32_t* chunk = w.block<uint32_t>(panels.panel(p), from + k);
        auto fetch = prefetch.turn(p, chunk);
        float* const at = out + p * kPanel;
        Floats sums[1][kPanel / kLanes];
        each_sum(sums, [&](Floats& sum, int, int c) { sum = load(at + c); });
        product.accumulate(sums, x, chunk, scales[p] + k / Codes::kRun, 0, [&] { fetch(); });
        each_sum(sums, [&](Floats& sum, int, int c) { store(at + c, sum); });
      }
    }
  }
}

}  // namespace

void multiply_panels(const RowBlock& row_block, const Matrix& w, MultiPanel panels, float* out) {
  if constexpr (kMaxPanels > 1) {
    std::fill_n(out, panels.count * row_block.tiles.rows * kPanel, 0.0f);
    if (row_block.operand.dtype == DType::int8) {
      return with_byte_codes(
          w, [&]<class Codes>() { multiply_integers<Codes>(row_block, w, panels, out); });
    }
    with_constant<kMultiPanelRows>(row_block.tiles.rows, [&]<int kRows>() {
      if (w.dtype == DType::compressed)
        return multiply_compressed<kRows>(row_block, w, panels, out);
      with_float(w.dtype, [&]<class T>(T) { multiply_plain<T, kRows>(row_block, w, panels, out); });
    });
  }
}

}  // namespace chitu
