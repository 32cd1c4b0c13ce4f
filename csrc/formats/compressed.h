// bfloat16 panels in 12 bits a weight, with nothing lost.
//
// Nearly all of a panel's weights have one of 16 high bytes, so each keeps its low byte and a code
// of 4 bits. A group with any other weight is irregular: half of its high bytes take the place of
// the codes, and the rest lie elsewhere. So it has 16 bits a weight, and about 1 group in 40 does.
//
//   panel    a header, a bit for each group that is irregular, padding to 64 bytes, then groups
//   group    4 of depth, which are 128 weights: [128] low bytes, [64] pairs of codes
//
// Within a group the order suits this build's vectors. Reading gives back the plain panel, so a
// product has the bits that it would have had uncompressed.
#pragma once

#include "formats/panel.h"

namespace chitu {

constexpr int kGroupDepth = 4, kGroupWeights = kGroupDepth * kPanel;
constexpr int kGroupBytes = 192, kSpillBytes = 64;

struct CompressedHeader {
  uint8_t high_bytes[16];
  const uint8_t* spill;  // [irregular groups][kSpillBytes]
};

constexpr int header_bytes(int depth) {
  return round_up(sizeof(CompressedHeader) + depth / kChunk, 64);
}

// Reads a panel's groups in order.
class Expander {
 public:
  Expander() = default;

  // From depth k on, a multiple of kChunk.
  Expander(const uint8_t* panel, int depth, int k)
      : irregular_(panel + sizeof(CompressedHeader)),
        next_(panel + header_bytes(depth) + k / kGroupDepth * kGroupBytes),
        header_(load_bytes<CompressedHeader>(panel)) {
    for (; k > 0; k -= kChunk) header_.spill += std::popcount(*irregular_++) * kSpillBytes;
    CHITU_UNROLL for (int i = 0; i < kSpillLead; ++i) prefetch_spill(i);
  }

  const uint8_t* position() const { return next_; }

  // Call it before each chunk's groups.
  CHITU_INLINE void begin_chunk() { flags_ = *irregular_++; }

  // Writes the next group as a plain panel has it.
  CHITU_INLINE void expand(BFloat16* to) {
    expand(to, [](int, int) {});
  }

  // The same, calling written(k, column) after each two vectors.
  template <class Written>
  CHITU_INLINE void expand(BFloat16* to, const Written& written) {
    constexpr int kSize = sizeof(Octets), kParts = kSpillBytes / kSize;
    Octets high[kParts][2];
    const auto coded = [&](int part) {
      return load_bytes<Octets>(next_ + kGroupWeights + part * kSize);
    };
    if (flags_ & 1) [[unlikely]] {
      CHITU_UNROLL for (int part = 0; part < kParts; ++part) {
        high[part][0] = coded(part);
        high[part][1] = load_bytes<Octets>(header_.spill + part * kSize);
      }
      prefetch_spill(kSpillLead);
      header_.spill += kSpillBytes;
    } else {
      CHITU_UNROLL for (int part = 0; part < kParts; ++part) {
        high[part][0] = look_up(header_.high_bytes, coded(part) & 15);
        high[part][1] = look_up(header_.high_bytes, Octets(Words(coded(part)) >> 4) & 15);
      }
    }
    CHITU_UNROLL for (int half = 0; half < 2; ++half) {
      CHITU_UNROLL for (int part = 0; part < kParts; ++part, to += kSize) {
        const auto low = load_bytes<Octets>(next_ + half * kSpillBytes + part * kSize);
        store_bytes(to, Words(join_bytes<false>(low, high[part][half])));
        store_bytes(to + kSize / 2, Words(join_bytes<true>(low, high[part][half])));
        written(2 * half, 2 * part * kLanes);
      }
    }
    flags_ >>= 1, next_ += kGroupBytes;
  }

 private:
  static constexpr int kSpillLead = 3;  // groups. The next panel's usually follow

  CHITU_INLINE void prefetch_spill(int ahead) const {
    __builtin_prefetch(header_.spill + ahead * kSpillBytes, 0, 2);
  }

  const uint8_t *irregular_, *next_;
  CompressedHeader header_;
  unsigned flags_ = 0;
};

}  // namespace chitu
