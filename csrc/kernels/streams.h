// A few rows times several panels at once. Reading the weights is then all that takes time, and a
// core reads several distant runs of memory faster than one: by a fifth on Zen 3, and a sixth on
// Skylake.
#pragma once

#include "kernels/band.h"

namespace chitu {

constexpr int kStreamRows = 3;            // at most
constexpr int kStreamLead = kLanes * 64;  // bytes

// The panels first, first + gap, and so on. Their sums are [count][rows][32].
struct Streams {
  int first, gap, count;

  int panel(int stream) const { return first + stream * gap; }
};

inline bool can_stream(const Band& band, const Matrix& w) {
  if (band.operand == DType::int8) return band.strips.rows == 1;
  return band.strips.rows <= kStreamRows && w.bits() >= 12 && !needs_widening(band, w);
}

template <int kBytes>
CHITU_INLINE void prefetch_ahead(const void* weights) {
  CHITU_UNROLL for (int line = 0; line < kBytes; line += 64) {
    __builtin_prefetch(static_cast<const char*>(weights) + kStreamLead + line);
  }
}

template <class T, int kRows>
void stream_plain(const Band& band, const Matrix& w, Streams streams, float* out) {
  constexpr int kVectors = tile_columns(kRows) / kLanes;
  constexpr int kTurn = kRows == 1 ? 2 : 8;  // depth, of one stream before the next
  const auto* strip = band.strip<StripElement<T>>(0, 0);
  const T* first = w.block<T>(streams.first, 0);
  const int64_t gap = int64_t(streams.gap) * band.depth * kPanel;
  for (int k = 0; k < band.depth; k += kTurn) {
    for (int stream = 0; stream < streams.count; ++stream) {
      const T* panel = first + stream * gap + k * kPanel;
      prefetch_ahead<kTurn * kPanel * sizeof(T)>(panel);
      CHITU_UNROLL for (int column = 0; column < kPanel; column += tile_columns(kRows)) {
        float* const at = out + stream * kRows * kPanel + column;
        Floats sums[kRows][kVectors];
        each_sum(sums, [&](Floats& sum, int r, int c) { sum = load(at + r * kPanel + c); });
        CHITU_UNROLL for (int i = 0; i < kTurn; i += 2) {
          accumulate<T>(sums, strip + strip_offset(kRows, 0, k) + i,
                        panel + panel_offset<T>(i, column));
        }
        each_sum(sums, [&](Floats& sum, int r, int c) { store(at + r * kPanel + c, sum); });
      }
    }
  }
}

template <int kRows>
void stream_compressed(const Band& band, const Matrix& w, Streams streams, float* out) {
  constexpr int kTurn = kRows < 3 ? 8 : 16;
  const auto* strip = band.strip<StripElement<BFloat16>>(0, 0);
  Expander all[kStreams];
  for (int stream = 0; stream < streams.count; ++stream) {
    all[stream] = {w.block<uint8_t>(streams.panel(stream), 0), band.depth, 0};
  }
  for (int k = 0; k < band.depth; k += kTurn) {
    for (int stream = 0; stream < streams.count; ++stream) {
      Expander weights = all[stream];
      if (k % kChunk == 0) weights.begin_chunk();
      float* const at = out + stream * kRows * kPanel;
      Floats sums[kRows][kPanel / kLanes];
      each_sum(sums, [&](Floats& sum, int r, int c) { sum = load(at + r * kPanel + c); });
      _Pragma("GCC unroll 2") for (int i = 0; i < kTurn; i += kGroupDepth) {
        prefetch_ahead<kGroupBytes>(weights.position());
        accumulate_group(sums, strip + strip_offset(kRows, 0, k) + i, weights);
      }
      each_sum(sums, [&](Floats& sum, int r, int c) { store(at + r * kPanel + c, sum); });
      all[stream] = weights;
    }
  }
}

// For one row. With more, the arithmetic is what takes time.
template <int kCount>
void stream_bytes(const Band& band, const Matrix& w, Streams streams, float* out) {
  const ByteChunk* strip = band.strip<ByteChunk>(0, 0);
  const uint32_t* words = w.block<uint32_t>(streams.first, 0);
  const int64_t panel = w.scales.groups * kPanel, gap = streams.gap * panel;  // in scales
  const BFloat16* scales = static_cast<const BFloat16*>(w.scales.data) + streams.first * panel;
  for (int left = band.depth; left > 0; left -= kChunk, ++strip, scales += kPanel) {
    Ints dots[kCount][kPanel / kLanes];
    each_sum(dots, [&](Ints& dot, int, int) { dot = strip->correction + Ints{}; });
    for (int s = 0; s < kCount; ++s) __builtin_prefetch(scales + s * gap + 2 * kPanel);
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += 4, words += kPanel) {
      const auto stream = [&](int s) { return words + s * gap * (kChunk / 4); };
      const Words x = load_bytes<uint32_t>(strip->values + k) + Words{};
      CHITU_UNROLL for (int s = 0; s < kCount; ++s) prefetch_ahead<4 * kPanel>(stream(s));
      each_sum(dots, [&](Ints& dot, int s, int c) {
        dot = byte_dot_add(load_bytes<Words>(stream(s) + c), x, dot);
      });
    }
    each_sum(dots, [&](Ints& dot, int s, int c) {
      const Floats scale = load(scales + s * gap + c) * strip->scale;
      float* sum = out + s * kPanel + c;
      store(sum, multiply_add(__builtin_convertvector(dot, Floats), scale, load(sum)));
    });
  }
}

inline void multiply_streams(const Band& band, const Matrix& w, Streams streams, float* out) {
  if constexpr (kStreams > 1) {
    std::fill_n(out, streams.count * band.strips.rows * kPanel, 0.0f);
    if (band.operand == DType::int8) {
      return with_constant<kStreams>(
          streams.count, [&]<int kCount>() { stream_bytes<kCount>(band, w, streams, out); });
    }
    with_constant<kStreamRows>(band.strips.rows, [&]<int kRows>() {
      if (w.dtype == DType::compressed) return stream_compressed<kRows>(band, w, streams, out);
      with_float(w.dtype, [&]<class T>(T) { stream_plain<T, kRows>(band, w, streams, out); });
    });
  }
}

}  // namespace chitu
