// The tile that multiplies low-bit codes, as they lie in a panel, by activations rounded to int8.
//
// Activations have a scale for each chunk. The sum of a run of products is an exact integer, and
// runs are scaled and added in order, so no output's bits depend on the rows around it.
#pragma once

#include "formats/byte_codes.h"
#include "gemm/tile.h"
#include "simd/byte_dot.h"

namespace chitu {

constexpr int kIntegerTileRows = kLanes == 16 ? 6 : 4;  // each has two accumulators of each kind

constexpr int integer_tile_columns(int rows) { return rows == 1 ? kPanel : 2 * kLanes; }

// Packed rows are [depth / 32][rows] of these. Sums of the values make up for the weights' zero,
// and for their offsets.
struct Int8Chunk {
  int8_t values[kChunk];
  float scale;
  int16_t sum, half_sum;  // of all, and of the first 16
  float scaled_sum, scaled_half_sum;

  template <int kRun>
  CHITU_INLINE static auto of_run(int run, auto whole, auto half) {
    return kRun == kChunk ? whole : run == 0 ? half : whole - half;
  }
};

template <>
inline void PackedRows<Int8Chunk>::fill(int row, const float* from, int width) const {
  constexpr int kVectors = kChunk / kLanes;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the rounded value in the low bits
  // On the bits, so that a NaN wins.
  const auto larger = [](Floats a, Floats b) {
    return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
  };
  const auto add_words = [](Floats a, Floats b) { return Floats(Words(a) + Words(b)); };
  for (int k = 0; k < width; k += kChunk) {
    Floats x[kVectors], top{};
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
      x[v] = load(from + k + v * kLanes, width - k - v * kLanes);
      top = larger(top, Floats(Words(x[v]) & 0x7fffffff));
    }
    Int8Chunk& chunk = data[k / kChunk * rows + row];
    const float largest = reduce(top, larger), inverse = largest > 1e-30f ? 127 / largest : 0;
    Words sums{};  // the first half's, plus the second's times 2¹⁶
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words rounded = Words(x[v] * inverse + kRounder) - Words(splat(kRounder));
      store_bytes(chunk.values + v * kLanes, __builtin_convertvector(rounded, Bytes));
      sums += v < kVectors / 2 ? rounded : rounded << 16;
    }
    const auto both = std::bit_cast<uint32_t>(reduce(Floats(sums), add_words));
    chunk.half_sum = both, chunk.sum = both + ((both + 0x8000) >> 16);
    chunk.scale = largest * (1.0f / 127);
    chunk.scaled_sum = chunk.sum * chunk.scale;
    chunk.scaled_half_sum = chunk.half_sum * chunk.scale;
  }
}

// Reads one kind of codes, and multiplies them.
template <class Codes>
class IntegerProduct {
 public:
  static constexpr int kRuns = kChunk / Codes::kRun;          // in a chunk
  static constexpr int kWords = Codes::kStoredBits * kPanel;  // of a panel's chunk

  CHITU_INLINE explicit IntegerProduct(const Matrix& w)
      : codes_(w.byte_levels),
        shift_(Dot::kBias - w.byte_levels.zero),
        has_offsets_(has_offsets(w.scales)) {}

  // Advances the sums, of the columns from `column` on, by one chunk. It calls fetch() once for
  // every line that the panel's chunk has.
  template <int kRows, int kVectors, class Fetch>
  CHITU_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const Int8Chunk* x,
                               const uint32_t* chunk, const RunScales* scales, int column,
                               const Fetch& fetch) const {
    constexpr int kRun = Codes::kRun, kLines = kWords / 16;
    CHITU_UNROLL for (int run = 0; run < kRuns; ++run) {
      Dot dots[kRows][kVectors];
      each_sum(dots, [&](Dot& dot, int r, int) {
        dot = Dot(shift_ * Int8Chunk::of_run<kRun>(run, x[r].sum, x[r].half_sum));
      });
      CHITU_UNROLL for (int step = 0; step < kRun / 4; ++step) {
        const int q = run * kRun / 4 + step;
        CHITU_UNROLL for (int i = q * kLines / kQuads; i < (q + 1) * kLines / kQuads; ++i) fetch();
        Words quads[kVectors];
        CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
          quads[v] = codes_.quad(chunk + column + v * kLanes, q);
        }
        each_sum(dots, [&](Dot& dot, int r, int c) {
          dot.add(quads[c / kLanes], load_bytes<uint32_t>(x[r].values + 4 * q) + Words{}, step);
        });
      }
      each_sum(sums, [&](Floats& sum, int r, int c) {
        const Floats dot = __builtin_convertvector(dots[r][c / kLanes].sum(), Floats);
        sum = multiply_add(dot, load(scales[run].scale + column + c) * x[r].scale, sum);
      });
      if (!has_offsets_) continue;
      each_sum(sums, [&](Floats& sum, int r, int c) {
        const float inputs = Int8Chunk::of_run<kRun>(run, x[r].scaled_sum, x[r].scaled_half_sum);
        sum = multiply_add(load(scales[run].offset + column + c), splat(inputs), sum);
      });
    }
  }

 private:
  using Dot = ByteDot<Codes::kBits>;

  Codes codes_;
  int shift_;  // from what the dot product multiplies to a level less the zero
  bool has_offsets_;
};

struct IntegerTile {
  const Int8Chunk* packed;
  const uint32_t* codes;
  const RunScales* scales;
  int depth;
  Rows sums;
  bool resume;  // add to the sums, rather than start from zero
};

template <class Codes, int kRows>
void multiply_integer_rows(const Matrix& w, const IntegerTile& tile, Prefetch& prefetch) {
  using Product = IntegerProduct<Codes>;
  constexpr int kColumns = integer_tile_columns(kRows);
  const Product product(w);
  Prefetch ahead = prefetch;
  _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kColumns) {
    const Rows out = tile.sums.from(0, column);
    Floats sums[kRows][kColumns / kLanes] = {};
    if (tile.resume) each_sum(sums, [&](Floats& sum, int r, int c) { sum = load(out[r] + c); });
    const Int8Chunk* x = tile.packed;
    const uint32_t* chunk = tile.codes;
    const RunScales* scales = tile.scales;
    for (int left = tile.depth; left > 0; left -= kChunk) {
      product.accumulate(sums, x, chunk, scales, column, [&] { ahead.fetch<1>(); });
      x += kRows, chunk += Product::kWords, scales += Product::kRuns;
    }
    each_sum(sums, [&](Floats& sum, int r, int c) { store(out[r] + c, sum); });
  }
  prefetch = ahead;
}

template <class Codes>
void multiply_integer_tile(int rows, const Matrix& w, const IntegerTile& tile, Prefetch& prefetch) {
  static constexpr auto kByRows = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array{multiply_integer_rows<Codes, i + 1>...};
  }(std::make_integer_sequence<int, kIntegerTileRows>());
  kByRows[rows - 1](w, tile, prefetch);
}

}  // namespace chitu
