// How a panel holds codes of 2 to 8 bits, so that a byte dot product can read them directly.
//
//   panel   [depth / 32][bits][32] uint32: each column has `bits` words for a chunk of 32 codes
//
// A quad is four codes that are consecutive in depth, one in each byte of a word. Codes are split
// into planes that are 8, 4, 2 or 1 bits wide, the low bits first: 6 bits are planes of 4 and 2.
// A plane of width n is n words, and each has 8 / n quads side by side in its bytes. So a quad
// takes one shift and one mask for each plane, and no shuffle.
#pragma once

#include "formats/matrix.h"
#include "simd/simd.h"

namespace chitu {

constexpr int kQuads = kChunk / 4;

template <int kBits>
struct BitPlanes {
  static constexpr int kWidth = std::bit_floor(unsigned(kBits));  // of the first plane
  static constexpr int kPerWord = 8 / kWidth;                     // quads
  static constexpr uint32_t kMask = ((1u << kWidth) - 1) * 0x01010101;
  using Rest = BitPlanes<kBits - kWidth>;

  // Quad q of kLanes columns. Unless kMasked, the bits above each code may be anything.
  template <bool kMasked = true>
  CHITU_INLINE static Words quad(const uint32_t* chunk, unsigned q) {
    const Words low = load_bytes<Words>(chunk + q / kPerWord * kPanel) >> q % kPerWord * kWidth;
    if constexpr (kBits == kWidth) {
      return kMasked ? low & kMask : low;
    } else {
      return (low & kMask) | Rest::quad(chunk + kWidth * kPanel, q) << kWidth;
    }
  }

  // The inverse, into words that start as zeros.
  CHITU_INLINE static void add_quad(Words* words, unsigned q, Words codes) {
    words[q / kPerWord] |= (codes & kMask) << q % kPerWord * kWidth;
    if constexpr (kBits > kWidth) Rest::add_quad(words + kWidth, q, codes >> kWidth);
  }
};

// Integer number i of kLanes columns, each of which has them end to end in words [][32].
CHITU_INLINE Words packed_integer(const uint32_t* words, int bits, unsigned i) {
  const unsigned shift = i * bits % 32;
  words += i * bits / 32 * kPanel;
  Words value = load_bytes<Words>(words) >> shift;
  if (shift + bits > 32) value |= load_bytes<Words>(words + kPanel) << (32 - shift);
  return value & ((1u << bits) - 1);
}

}  // namespace chitu
