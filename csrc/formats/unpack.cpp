// Unpacks a panel of any format to floats.

#include "formats/compressed.h"
#include "formats/formats.h"
#include "formats/scales.h"

namespace chitu {
namespace {

// kRagged: each input may be in another group. Otherwise the group changes at most every 16.
template <class P, class Format, bool kRagged>
[[gnu::noinline]] void unpack_codes(const Matrix& w, int panel, int from, int depth, P* to,
                                    Prefetch& prefetch) {
  const Scales scales = w.scales_of(panel);
  const Format format(scales);
  const bool simple = is_simple(scales);
  const uint32_t* chunk = w.block<uint32_t>(panel, from);
  for (int k = from; k < from + depth; k += kChunk) {
    prefetch.fetch<2 * Format::kBits>();
    for (int column = 0; column < kPanel; column += kLanes) {
      P* const out = to + panel_offset<P>(0, column);
      const auto affine_at = [&](int i) __attribute__((always_inline)) {
        const int group = scales.group_of[k + i];
        if (simple) [[likely]]
          return simple_affine(scales, group, column);
        return general_affine(w.scales_of(panel), group, column);
      };
      if constexpr (kRagged) {
        _Pragma("GCC unroll 1") for (int q = 0; q < kQuads; ++q) {
          unpack_quad(format, chunk + column, q, out,
                      [&](int i) __attribute__((always_inline)) { return affine_at(4 * q + i); });
        }
      } else {
        Affine affine = affine_at(0);
        CHITU_UNROLL for (int q = 0; q < kQuads; ++q) {
          if (q == kQuads / 2 && scales.run < kChunk) [[unlikely]]
            affine = affine_at(kChunk / 2);
          unpack_quad(format, chunk + column, q, out, [&](int) { return affine; });
        }
      }
    }
    chunk += Format::kBits * kPanel, to += kChunk * kPanel;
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

template <int kBits>
void split_chunk(uint32_t* chunk) {
  for (int column = 0; column < kPanel; column += kLanes) {
    Words planes[kBits] = {};
    CHITU_UNROLL for (int q = 0; q < kQuads; ++q) {
      Words quad{};
      CHITU_UNROLL for (int i = 0; i < 4; ++i) {
        quad |= packed_integer(chunk + column, kBits, 4 * q + i) << 8 * i;
      }
      BitPlanes<kBits>::add_quad(planes, q, quad);
    }
    for (int i = 0; i < kBits; ++i) store_bytes(chunk + i * kPanel + column, planes[i]);
  }
}

}  // namespace

template <class P>
void unpack_as_stored(const Matrix& w, int panel, int from, int depth, P* to, Prefetch& prefetch) {
  if constexpr (!kPaired<P> || kHasPairDot) {
    if (w.dtype == DType::compressed) return expand(w, panel, from, depth, to, prefetch);
    if (w.bits <= 8) {
      return LowBitFormats::with(w.dtype, [&]<class Format>() {
        if (w.scales.run == 1)
          return unpack_codes<P, Format, true>(w, panel, from, depth, to, prefetch);
        unpack_codes<P, Format, false>(w, panel, from, depth, to, prefetch);
      });
    }
  }
  if constexpr (!kPaired<P>) {
    with_float(w.dtype, [&]<class T>(T) {
      const T* block = w.block<T>(panel, from);
      for (int k = 0; k < depth; ++k) {
        for (int column = 0; column < kPanel; column += kLanes) {
          store(to + k * kPanel + column, load_panel(block + k / 2 * 2 * kPanel, k % 2, column));
        }
      }
    });
  }
}

template void unpack_as_stored(const Matrix&, int, int, int, float*, Prefetch&);
template void unpack_as_stored(const Matrix&, int, int, int, BFloat16*, Prefetch&);

void unpack(const Matrix& w, int panel, int from, int depth, float* to, Prefetch& prefetch) {
  if (!w.order) return unpack_as_stored(w, panel, from, depth, to, prefetch);
  const auto is_wanted = [&](int input) { return input >= from && input < from + depth; };
  Prefetch idle{w.block<char>(panel, 0), 0};
  for (int k = 0; k < w.depth(); k += kChunk) {
    const int32_t* inputs = w.order + k;
    if (std::none_of(inputs, inputs + kChunk, is_wanted)) continue;
    alignas(64) float chunk[kChunk * kPanel];
    unpack_as_stored(w, panel, k, kChunk, chunk, idle);
    for (int i = 0; i < kChunk; ++i) {
      if (!is_wanted(inputs[i])) continue;
      std::copy_n(chunk + i * kPanel, kPanel, to + (inputs[i] - from) * kPanel);
    }
  }
}

void split_into_planes(uint32_t* words, int panels, int64_t panel_words, int chunks, int bits) {
  with_constant<7>(bits, [&]<int kBits>() {  // 8-bit codes are their own plane already
    for (; panels > 0; --panels, words += panel_words) {
      for (int i = 0; i < chunks; ++i) split_chunk<kBits>(words + i * kBits * kPanel);
    }
  });
}

}  // namespace chitu
