// Low-bit codes as the unsigned bytes that the integer tile multiplies. Each kind has
//
//   kStoredBits, kBits   a code's width in the bit planes, and that of the byte that it stands for
//   kRun                 inputs that are summed before they are scaled, so must be in one group
//   Unpacked             the kind that many rows should copy it to first, or itself
//   quad(chunk, q)       the bytes of quad q
//
// chitu/ops/cpu/matrix.py lets only matrices that suit one of them round their inputs to int8.
#pragma once

#include "formats/bit_planes.h"
#include "simd/prefetch.h"

namespace chitu {

template <int kWidth, int kStored = kWidth, int kLength = kWidth < 4 || kWidth == 6 ? 16 : 32>
struct PlainBytes {
  static constexpr int kStoredBits = kStored, kBits = kWidth, kRun = kLength;
  using Unpacked =
      std::conditional_t<kStored == 4, PlainBytes, PlainBytes<kRun == 16 ? 6 : kWidth, 8, kRun>>;

  explicit PlainBytes(const ByteLevels&) {}

  CHITU_INLINE Words quad(const uint32_t* chunk, int q) const {
    return BitPlanes<kStoredBits>::quad(chunk, q);
  }
};

// Narrower bytes are quicker to multiply where products are first summed in 16 bits.
template <int kWidth, int kLength>
struct TableBytes {
  static constexpr int kStoredBits = 4, kBits = kWidth, kRun = kLength;
  using Unpacked = PlainBytes<kRun == 16 ? 6 : kWidth, 8, kRun>;

  uint8_t table[16];  // a copy, which the compiler can keep in a register

  explicit TableBytes(const ByteLevels& levels) { std::copy_n(levels.table, 16, table); }

  CHITU_INLINE Words quad(const uint32_t* chunk, int q) const {
    return Words(look_up(table, Octets(BitPlanes<4>::quad(chunk, q))));
  }
};

// The copy that many rows read where there is byte_matrix_add. Each two quads of a vector of
// columns are interleaved, so that a column's 8 bytes lie together.
template <int kLength>
struct ZippedBytes {
  static constexpr int kStoredBits = 8, kRun = kLength;
};

// Calls f<Codes>() for the matrix's kind.
template <class F>
CHITU_INLINE void with_byte_codes(const Matrix& w, const F& f) {
  if (w.byte_levels.table) {
    if (w.byte_levels.zero == 128) return f.template operator()<TableBytes<8, 32>>();
    if (w.scales.run == 32) return f.template operator()<TableBytes<5, 32>>();
    return f.template operator()<TableBytes<5, 16>>();
  }
  with_constant<8>(w.bits, [&]<int kBits>() {
    if constexpr (kBits != 1 && kBits != 7) f.template operator()<PlainBytes<kBits>>();
  });
}

// What scales the sum of a run's products, and the sum of its inputs.
struct RunScales {
  alignas(64) float scale[kPanel], offset[kPanel];
};

inline bool has_offsets(const Scales& s) { return s.offsets || s.zeros; }

constexpr int kScaleFetches = 2;
constexpr int kScaleDepth = 512;

// For each run in `depth` of a panel, from `from` on, which is a multiple of kScaleDepth. Offsets
// are written only if it has them. It prefetches kScaleFetches times for each run's scales, and as
// often for its offsets.
void unpack_scales(const Matrix& w, int panel, int from, int depth, int run, RunScales* to,
                   Prefetch& prefetch);

}  // namespace chitu
