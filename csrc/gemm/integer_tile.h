// The tile that multiplies low-bit codes, as they lie in a panel, by activations rounded to int8.
//
// The sum of a run of products is an exact integer, and runs are scaled and added in order, so no
// output's bits depend on the rows around it.
//
// Activations have a scale for each chunk. One for each 256, which llama.cpp has for K types, is
// about a twelfth faster on Zen 5, but doubles the divergence that rounding them causes in Granite.
#pragma once

#include "formats/byte_codes.h"
#include "gemm/tile.h"
#include "simd/byte_dot.h"

namespace chitu {

constexpr int kIntegerTileRows = kLanes == 16 ? 6 : 4;  // each has two accumulators of each kind

constexpr int integer_tile_columns(int rows) { return rows == 1 ? kPanel : 2 * kLanes; }

// A chunk of a row of activations. Packed rows are [depth / 32][rows] of these.
template <int kRun>
struct Int8Chunk {
  int8_t values[kChunk];
  float scale;
  struct {
    int32_t start;  // of a dot product: it makes up for the weights' zero
    float sum;      // of the values, scaled: the weights' offset multiplies it
  } runs[kChunk / kRun];
};

// Rounds up to kLanes chunks of a row, which lie `stride` apart. A level, less the zero, is `shift`
// more than what ByteDot multiplies.
template <int kRun>
CHITU_INLINE void round_to_int8(const float* from, int count, int shift, Int8Chunk<kRun>* to,
                                int stride) {
  constexpr int kRuns = kChunk / kRun;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the rounded value in the low bits
  // On the bits, so that a NaN wins.
  const auto larger = [](Floats a, Floats b) {
    return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
  };
  const auto x = [&](int chunk, int i) {
    return load(from + chunk * kChunk + i, count - chunk * kChunk - i);
  };
  const int chunks = ceil_div(count, kChunk);
  Floats tops[kLanes], sums[kRuns][kLanes];
  CHITU_UNROLL for (int c = 0; c < kLanes; ++c) {
    tops[c] = Floats{};
    CHITU_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
      tops[c] = larger(tops[c], Floats(Words(x(c, i)) & 0x7fffffff));
    }
  }
  const Floats largest = reduce_each(tops, larger), scale = largest * (1.0f / 127);
  const Floats inverse = largest > 1e-30f ? 127 / largest : Floats{};
  CHITU_UNROLL for (int c = 0; c < kLanes; ++c) {
    CHITU_UNROLL for (int run = 0; run < kRuns; ++run) sums[run][c] = Floats{};
    if (c >= chunks) continue;
    CHITU_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
      const Floats shifted = x(c, i) * inverse[c] + kRounder;
      store_bytes(to[c * stride].values + i, low_bytes(Words(shifted)));
      sums[i / kRun][c] += shifted - kRounder;
    }
    to[c * stride].scale = scale[c];
  }
  CHITU_UNROLL for (int run = 0; run < kRuns; ++run) {
    Floats sum = reduce_each(sums[run], [](Floats a, Floats b) { return a + b; });
    sum = largest < kInfinity ? sum : Floats{};
    const Ints start = __builtin_convertvector(sum, Ints) * shift;
    sum *= scale;
    for (int c = 0; c < chunks; ++c) to[c * stride].runs[run] = {start[c], sum[c]};
  }
}

CHITU_INLINE Floats add_scaled(Floats sum, Ints dot, Floats weight_scales, float input_scale) {
  return multiply_add(__builtin_convertvector(dot, Floats), weight_scales * input_scale, sum);
}

// Reads one kind of codes, and multiplies them.
template <class Codes>
class IntegerProduct {
 public:
  static constexpr int kRuns = kChunk / Codes::kRun;          // in a chunk
  static constexpr int kWords = Codes::kStoredBits * kPanel;  // of a panel's chunk

  using Input = Int8Chunk<Codes::kRun>;
  using Dot = ByteDot<Codes::kBits>;

  CHITU_INLINE explicit IntegerProduct(const Matrix& w)
      : codes_(w.byte_levels), has_offsets_(has_offsets(w.scales)) {}

  // Advances the sums, of the columns from `column` on, by one chunk. It calls fetch() once for
  // every line that the panel's chunk has.
  template <int kRows, int kVectors, class Fetch>
  CHITU_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const Input* x,
                               const uint32_t* chunk, const RunScales* scales, int column,
                               const Fetch& fetch) const {
    constexpr int kRun = Codes::kRun, kLines = kWords / 16;
    CHITU_UNROLL for (int run = 0; run < kRuns; ++run) {
      Dot dots[kRows][kVectors];
      each_sum(dots, [&](Dot& dot, int r, int) { dot = Dot(x[r].runs[run].start); });
      CHITU_UNROLL for (int step = 0; step < kRun / 4; ++step) {
        const int q = run * kRun / 4 + step;
        CHITU_UNROLL for (int i = q * kLines / kQuads; i < (q + 1) * kLines / kQuads; ++i) fetch();
        Words quads[kVectors];
        CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
          quads[v] = codes_.quad(chunk + column + v * kLanes, q);
        }
        each_sum(dots, [&](Dot& dot, int r, int c) {
          dot.add(quads[c / kLanes], repeated(load_bytes<uint32_t>(x[r].values + 4 * q)), step);
        });
      }
      each_sum(sums, [&](Floats& sum, int r, int c) {
        sum = add_scaled(sum, dots[r][c / kLanes].sum(), load(scales[run].scale + column + c),
                         x[r].scale);
      });
      if (!has_offsets_) continue;
      each_sum(sums, [&](Floats& sum, int r, int c) {
        sum =
            multiply_add(load(scales[run].offset + column + c), repeated(x[r].runs[run].sum), sum);
      });
    }
  }

 private:
  Codes codes_;
  bool has_offsets_;
};

// The same bits, from products of two columns by two rows. An odd last row is paired with itself.
template <int kRun>
class IntegerProduct<ZippedBytes<kRun>> {
 public:
  static constexpr int kRuns = kChunk / kRun, kWords = kQuads * kPanel;

  using Input = Int8Chunk<kRun>;

  CHITU_INLINE explicit IntegerProduct(const Matrix& w) : has_offsets_(has_offsets(w.scales)) {}

  template <int kRows, int kVectors, class Fetch>
  CHITU_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const Input* x,
                               const uint32_t* chunk, const RunScales* scales, int column,
                               const Fetch& fetch) const {
    constexpr int kPairs = ceil_div(kRows, 2);
    const auto second = [&](int pair) -> const Input& {
      return x[std::min(2 * pair + 1, kRows - 1)];
    };
    CHITU_UNROLL for (int run = 0; run < kRuns; ++run) {
      Ints dots[kPairs][2 * kVectors];  // two columns each, with the rows taking turns
      each_sum(dots, [&](Ints& dot, int p, int) {
        dot =
            interleave(x[2 * p].runs[run].start + Ints{}, second(p).runs[run].start + Ints{}).first;
      });
      CHITU_UNROLL for (int k = run * kRun; k < (run + 1) * kRun; k += 8) {
        Words rows[kPairs];
        CHITU_UNROLL for (int p = 0; p < kPairs; ++p) {
          rows[p] = halves(load_bytes<Words>(x[2 * p].values + k / 16 * 16),
                           load_bytes<Words>(second(p).values + k / 16 * 16), k % 16);
        }
        CHITU_UNROLL for (int i = 0; i < kPanel / 8; ++i) fetch();
        CHITU_UNROLL for (int v = 0; v < 2 * kVectors; ++v) {
          const Words codes =
              load_bytes<Words>(chunk + (k / 4 + v % 2) * kPanel + column + v / 2 * kLanes);
          CHITU_UNROLL for (int p = 0; p < kPairs; ++p) dots[p][v] =
              byte_matrix_add(codes, rows[p], dots[p][v]);
        }
      }
      each_sum(sums, [&](Floats& sum, int r, int c) {
        const Ints* both = dots[r / 2] + c / kLanes * 2;
        const Ints dot = r % 2 ? shuffle(both[0], both[1], [](int i) { return 2 * i + 1; })
                               : shuffle(both[0], both[1], [](int i) { return 2 * i; });
        sum = add_scaled(sum, dot, load(scales[run].scale + column + c), x[r].scale);
      });
      if (!has_offsets_) continue;
      each_sum(sums, [&](Floats& sum, int r, int c) {
        sum =
            multiply_add(load(scales[run].offset + column + c), repeated(x[r].runs[run].sum), sum);
      });
    }
  }

 private:
  // The first or the second half of each.
  CHITU_INLINE static Words halves(Words a, Words b, bool second) {
    return second ? shuffle(a, b, [](int i) { return (i + i / 2 * 2 + 2) % (2 * kLanes); })
                  : shuffle(a, b, [](int i) { return (i + i / 2 * 2) % (2 * kLanes); });
  }

  bool has_offsets_;
};

struct IntegerTile {
  const void* packed;  // Int8Chunks
  const uint32_t* codes;
  const RunScales* scales;
  int depth;
  const float* so_far;  // [rows][32], to add to; or null
  Rows sums;
};

template <class Codes, int kRows>
void multiply_integer_rows(const Matrix& w, const IntegerTile& tile, Prefetch& prefetch) {
  using Product = IntegerProduct<Codes>;
  constexpr int kColumns = integer_tile_columns(kRows);
  constexpr bool kNear = kRows == 1 && kInterleavedPages == 1;  // 3% faster on Zen 5
  const Product product(w);
  Prefetch ahead = prefetch;
  _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kColumns) {
    const Rows out = tile.sums.from(0, column);
    auto* x = static_cast<const typename Product::Input*>(tile.packed);
    const uint32_t* chunk = tile.codes;
    const RunScales* scales = tile.scales;
    Floats sums[kRows][kColumns / kLanes];
    each_sum(sums, [&](Floats& sum, int r, int c) {
      sum = tile.so_far ? load(tile.so_far + r * kPanel + column + c) : Floats{};
    });
    for (int left = tile.depth; left > 0; left -= kChunk) {
      product.accumulate(sums, x, chunk, scales, column, [&] { ahead.fetch<1, kNear>(); });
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

// The same bits from AMX, for up to 16 rows and codes that are whole bytes. It finds each run's
// exact products, and meanwhile the vectors scale and add those of an earlier run.
template <int kRun>
void multiply_integer_tile_on_amx(int rows, const Matrix& w, const IntegerTile& tile,
                                  Prefetch& prefetch) {
  constexpr int kRuns = kChunk / kRun, kLag = 3;  // a write takes two runs' time to reach memory
  const AmxByteProducts<kRun> unit(rows);
  const auto* const x = static_cast<const Int8Chunk<kRun>*>(tile.packed);
  const int runs = tile.depth / kRun;
  const bool offsets = has_offsets(w.scales);
  Prefetch ahead = prefetch;
  Ints dots[kLag + 1][kAmxRows];
  for (int column = 0; column < kPanel; column += kLanes) {
    Floats sums[kAmxRows];
    const auto each_row = [&](const auto& f) {
      CHITU_UNROLL for (int r = 0; r < kAmxRows; ++r) {
        if (r < rows) f(sums[r], r);
      }
    };
    CHITU_UNROLL for (int r = 0; r < kAmxRows; ++r) {
      sums[r] = tile.so_far && r < rows ? load(tile.so_far + r * kPanel + column) : Floats{};
    }
    for (int pair = 0; pair < runs + kLag; pair += 2) {
      CHITU_UNROLL for (int run = pair; run < pair + 2; ++run) {
        if (run < runs) {
          const int8_t* inputs = x[run / kRuns * rows].values + run % kRuns * kRun;
          const uint32_t* codes = tile.codes + run * kRun / 4 * kPanel + column;
          run == pair ? unit.template start<0>(inputs, sizeof *x, codes)
                      : unit.template start<1>(inputs, sizeof *x, codes);
          ahead.fetch<kRun / 2>();
        }
        if (run > 0 && run <= runs) {
          Ints* to = dots[(run - 1) % (kLag + 1)];
          run == pair ? unit.template finish<1>(to) : unit.template finish<0>(to);
        }
        if (run < kLag || run >= runs + kLag) continue;
        const unsigned done = run - kLag;
        const Int8Chunk<kRun>* own = x + done / kRuns * rows;
        const Floats scale = load(tile.scales[done].scale + column);
        each_row([&](Floats& sum, int r) {
          const Ints dot = dots[done % (kLag + 1)][r] + own[r].runs[done % kRuns].start;
          sum = add_scaled(sum, dot, scale, own[r].scale);
        });
        if (!offsets) continue;
        const Floats offset = load(tile.scales[done].offset + column);
        each_row([&](Floats& sum, int r) {
          sum = multiply_add(offset, splat(own[r].runs[done % kRuns].sum), sum);
        });
      }
    }
    each_row([&](Floats& sum, int r) { store(tile.sums[r] + column, sum); });
  }
  prefetch = ahead;
}

}  // namespace chitu
