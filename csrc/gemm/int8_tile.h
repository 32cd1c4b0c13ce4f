// The tile for int8 weights where the processor has byte dot products. Activations are rounded to
// int8 too, and both have a scale for each chunk: a chunk's sum is exact, and chunks add in order.
#pragma once

#include "gemm/tile.h"

namespace chitu {

constexpr int kInt8TileRows = kLanes == 16 ? 6 : 4;  // each has two accumulators of each kind

constexpr int int8_tile_columns(int rows) { return rows == 1 ? kPanel : 2 * kLanes; }

// Packed rows are [depth / 32][rows] of these.
struct Int8Chunk {
  int8_t values[kChunk];
  float scale;
  int32_t correction;  // takes kByteDotExcess out again
};

template <>
inline void PackedRows<Int8Chunk>::fill(int row, const float* from, int width) const {
  for (int k = 0; k < width; k += kChunk) {
    Floats x[kChunk / kLanes], top{}, sum{};
    // On the bits, so that a NaN wins.
    const auto larger = [](Floats a, Floats b) {
      return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
    };
    CHITU_UNROLL for (int v = 0; v < kChunk / kLanes; ++v) {
      x[v] = load(from + k + v * kLanes, width - k - v * kLanes);
      top = larger(top, Floats(Words(x[v]) & 0x7fffffff));
    }
    Int8Chunk& chunk = data[k / kChunk * rows + row];
    const float largest = reduce(top, larger), inverse = largest > 1e-30f ? 127 / largest : 0;
    CHITU_UNROLL for (int v = 0; v < kChunk / kLanes; ++v) {
      const Floats shifted =
          x[v] * inverse + 0x1.8p23f;  // leaves the rounded value in the low bits
      store_bytes(chunk.values + v * kLanes, __builtin_convertvector(Words(shifted), Bytes));
      sum += shifted - 0x1.8p23f;
    }
    chunk.scale = largest * (1.0f / 127);
    chunk.correction = largest < kInfinity ? -kByteDotExcess * int(reduce_sum(sum)) : 0;
  }
}

// out is [rows][stride]. The matrix has a bfloat16 scale for each chunk, and no zeros.
template <int kRows>
void multiply_int8_rows(int column, const Int8Chunk* packed, const Matrix& w, int panel, int from,
                        int depth, float* out, int64_t stride, Prefetch& prefetch) {
  constexpr int kVectors = int8_tile_columns(kRows) / kLanes;
  out += column;
  const uint32_t* words = w.block<uint32_t>(panel, from) + column;
  const BFloat16* scales = static_cast<const BFloat16*>(w.scales.data) + column +
                           (int64_t(panel) * w.scales.groups + from / kChunk) * kPanel;
  Prefetch ahead = prefetch;
  Floats sums[kRows][kVectors];
  CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = from ? load(out + r * stride + v * kLanes) : Floats{};
    }
  }
  for (int left = depth; left > 0; left -= kChunk, packed += kRows, scales += kPanel) {
    __builtin_prefetch(scales + 32 * kPanel, 0, 2);
    Ints dots[kRows][kVectors];
    CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = packed[r].correction + Ints{};
    }
    CHITU_UNROLL for (int k = 0; k < kChunk; k += 4, words += kPanel) {
      Words weights[kVectors];
      ahead.fetch<2>();
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        weights[v] = load_bytes<Words>(words + v * kLanes);
      }
      CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
        const Words x = load_bytes<uint32_t>(packed[r].values + k) + Words{};
        CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
          dots[r][v] = byte_dot_add(weights[v], x, dots[r][v]);
        }
      }
    }
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scale = load(scales + v * kLanes);
      CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats dot = __builtin_convertvector(dots[r][v], Floats);
        sums[r][v] = multiply_add(dot, scale * packed[r].scale, sums[r][v]);
      }
    }
  }
  CHITU_UNROLL for (int r = 0; r < kRows; ++r) {
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v)
        store(out + r * stride + v * kLanes, sums[r][v]);
  }
  prefetch = ahead;
}

template <class... Args>
CHITU_INLINE void multiply_int8_tile(int rows, Args&&... args) {
  if constexpr (kHasByteDot) {
    for (int column = 0; column < kPanel; column += int8_tile_columns(rows)) {
      with_constant<kInt8TileRows>(
          rows, [&]<int kRows>() { multiply_int8_rows<kRows>(column, args...); });
    }
  }
}

}  // namespace chitu
