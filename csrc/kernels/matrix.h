// Weights as panels, and unpacking the low-bit ones. chitu/ops/cpu/matrix.py writes them.
#pragma once

#include "kernels/compressed.h"
#include "kernels/types.h"

namespace chitu {

// A low-bit weight is (level of its code - zero) * scale, with a scale and zero for each group of
// an output's inputs.
struct Scales {
  const void* data;  // [panels][groups][32]
  DType dtype;
  const uint8_t* zeros;  // the same, or null
  int groups;
  const int32_t* group_of;  // [depth]
  bool by_chunk;            // no chunk has two groups
  const float* levels;      // of the 16 nibbles
};

// [outputs, inputs] as a checkpoint has it; each of its rows is a column of some panel. A low-bit
// panel is [depth / n][32] words of n codes each, the earliest in the low bits.
struct Matrix {
  const void* data;  // zeros where padded
  DType dtype;
  int outputs;
  int inputs;
  const float* bias;  // or null
  DType coarsest;     // that its inputs may be rounded to: float32, bfloat16 or int8
  Scales scales;

  int depth() const { return round_up(inputs, kChunk); }
  int panels() const { return ceil_div(outputs, kPanel); }

  int bits() const {
    constexpr int kBits[] = {16, 16, 32, 8, 8, 4, 12};
    return kBits[int(dtype)];
  }

  // What its inputs are rounded to on this processor.
  DType operand() const {
    if (kHasByteDot && coarsest == DType::int8) return DType::int8;
    const bool narrow = coarsest != DType::float32 && dtype != DType::float16;
    return kHasPairDot && narrow && dtype != DType::float32 ? DType::bfloat16 : DType::float32;
  }

  // A panel from depth k on.
  template <class T>
  const T* block(int panel, int k) const {
    int64_t bytes = (int64_t(panel) * depth() + k) * kPanel / 8 * bits();
    if (dtype == DType::compressed) bytes += int64_t(panel) * header_bytes(depth());
    return reinterpret_cast<const T*>(static_cast<const char*>(data) + bytes);
  }
};

// The scales of kLanes columns in one group, ready to apply.
struct Affine {
  Floats scale, offset;

  CHITU_INLINE Affine(const Scales& scales, int panel, int k, int column) {
    const int64_t at = (int64_t(panel) * scales.groups + scales.group_of[k]) * kPanel + column;
    scale = with_float(scales.dtype, [&]<class T>(T) {
      const T* from = static_cast<const T*>(scales.data) + at;
      __builtin_prefetch(from + 512, 0, 2);
      return load(from);
    });
    offset = Floats{};
    if (scales.zeros) {
      const Ints zeros = Ints(widen(load_bytes<Bytes>(scales.zeros + at)));
      offset = -scale * __builtin_convertvector(zeros, Floats);
    }
  }

  CHITU_INLINE Floats operator()(Floats level) const { return multiply_add(level, scale, offset); }
};

// The level of code number i in each word.
template <DType kCode>
CHITU_INLINE Floats level(Words codes, int i, const float* levels) {
  if constexpr (kCode == DType::nibble) return look_up(levels, codes >> 4 * i);
  if constexpr (kCode == DType::float8) {
    // Shorter than float8_value. Subnormals can slow it, but scaled weights have few.
    return Floats(Words(Ints(codes << (24 - 8 * i)) >> 4) & 0x87f00000) * 0x1p120f;
  }
  return __builtin_convertvector(Ints(codes >> 8 * i & 0xff) - 128, Floats);
}

template <class P, DType kCode, bool kByChunk>
void unpack_codes(const Matrix& w, int panel, int from, int depth, P* to, Prefetch& prefetch) {
  constexpr int kCodes = kCode == DType::nibble ? 8 : 4;  // in a word
  const Scales scales = w.scales;
  float levels[16];
  if (kCode == DType::nibble) std::copy_n(scales.levels, 16, levels);
  const uint32_t* words = w.block<uint32_t>(panel, from);
  for (int chunk = 0; chunk < depth; chunk += kChunk) {
    prefetch.fetch<kChunk / kCodes * 2>();
    for (int column = 0; column < kPanel; column += kLanes) {
      const Affine common(scales, panel, from + chunk, column);
      for (int k = chunk; k < chunk + kChunk; k += kCodes) {
        const Words codes = load_bytes<Words>(words + k / kCodes * kPanel + column);
        const auto weight = [&](int i) __attribute__((always_inline)) {
          const Floats plain = level<kCode>(codes, i, levels);
          return kByChunk ? common(plain) : Affine(scales, panel, from + k + i, column)(plain);
        };
        CHITU_UNROLL for (int i = 0; i < kCodes; i += 2) {
          P* pair = to + panel_offset<P>(k + i, column);
          if constexpr (kPaired<P>) {
            store_bytes(pair, make_pairs(weight(i), weight(i + 1)));
          } else {
            store(pair, weight(i)), store(pair + kPanel, weight(i + 1));
          }
        }
      }
    }
  }
}

template <class P>
void expand(const Matrix& w, int panel, int from, int depth, P* to, Prefetch& prefetch) {
  Prefetch ahead = prefetch;
  Expander weights(w.block<uint8_t>(panel, 0), w.depth(), from);
  for (int k = 0; k < depth; k += kGroupDepth, to += kGroupWeights) {
    if (k % kChunk == 0) weights.begin_chunk();
    ahead.fetch<kGroupBytes / 64>();
    if constexpr (kPaired<P>) {
      weights.expand(to);
    } else {
      alignas(64) BFloat16 group[kGroupWeights];
      weights.expand(group);
      CHITU_UNROLL for (int i = 0; i < kGroupDepth; ++i) {
        CHITU_UNROLL for (int column = 0; column < kPanel; column += kLanes) {
          store(to + i * kPanel + column, load_panel(group + i / 2 * 2 * kPanel, i % 2, column));
        }
      }
    }
  }
  prefetch = ahead;
}

// Writes `depth` of a panel, from `from` on, as a panel of P.
template <class P>
void unpack(const Matrix& w, int panel, int from, int depth, P* to, Prefetch& prefetch) {
  const auto codes = [&]<DType kCode>() {
    const auto run =
        w.scales.by_chunk ? unpack_codes<P, kCode, true> : unpack_codes<P, kCode, false>;
    run(w, panel, from, depth, to, prefetch);
  };
  if (w.dtype == DType::compressed) return expand(w, panel, from, depth, to, prefetch);
  if (w.dtype == DType::nibble) return codes.template operator()<DType::nibble>();
  if (w.dtype == DType::float8) return codes.template operator()<DType::float8>();
  if (w.dtype == DType::int8) return codes.template operator()<DType::int8>();
  if constexpr (!kPaired<P>) {
    with_float(w.dtype, [&]<class T>(T) {
      for (int k = 0; k < depth; ++k) {
        for (int column = 0; column < kPanel; column += kLanes) {
          const T* pair = w.block<T>(panel, from + k / 2 * 2);
          store(to + k * kPanel + column, load_panel(pair, k % 2, column));
        }
      }
    });
  }
}

// The table starts at the token `first`, and those that it lacks get zeros.
inline void embed(Step step, const int32_t* tokens, Matrix table, int first, float scale, Rows y) {
  step.each_row(kPanel * y.width, [&](int row) {
    const int entry = tokens[row] - first, panel = entry / kPanel, column = entry % kPanel;
    if (entry < 0 || entry >= table.outputs) return void(std::fill_n(y[row], y.width, 0.0f));
    Prefetch prefetch{table.block<char>(panel, kChunk), 64};
    for (int k = 0; k < y.width; k += kChunk) {
      alignas(64) float block[kChunk][kPanel];
      unpack(table, panel, k, kChunk, block[0], prefetch);
      for (int i = 0; i < std::min(kChunk, y.width - k); ++i)
        y[row][k + i] = block[i][column] * scale;
    }
  });
}

}  // namespace chitu
