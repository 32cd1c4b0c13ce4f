// bfloat16 panels in 12 bits a weight, with nothing lost.
//
// Nearly all of a panel's weights have one of 16 high bytes, so each keeps its low byte and a code
// of 4 bits. A group with any other weight is irregular: half of its high bytes take the place of
// the codes, and the rest lie elsewhere. So it has 16 bits a weight, and about 1 group in 40 does.
//
//   panel    a Header, a bit for each group that is irregular, padding to 64 bytes, then groups
//   group    4 of depth, which are 128 weights: [128] low bytes, [64] pairs of codes
//
// Within a group the order suits this build's vectors. Reading gives back the plain panel, so a
// product has the bits that it would have had uncompressed.
#pragma once

#include <numeric>

#include "kernels/tile.h"
#include "kernels/types.h"

namespace chitu {

constexpr int kGroupDepth = 4, kGroupWeights = kGroupDepth * kPanel;
constexpr int kGroupBytes = 192, kSpillBytes = 64;

struct Header {
  uint8_t high_bytes[16];
  const uint8_t* spill;  // [irregular groups][kSpillBytes]
};

constexpr int header_bytes(int depth) { return round_up(sizeof(Header) + depth / kChunk, 64); }

constexpr int64_t compressed_bytes(int depth) {
  return header_bytes(depth) + depth / kGroupDepth * kGroupBytes;
}

// Reads a panel's groups in order.
class Expander {
 public:
  Expander() = default;

  // From depth k on, a multiple of kChunk.
  Expander(const uint8_t* panel, int depth, int k)
      : irregular_(panel + sizeof(Header)),
        next_(panel + header_bytes(depth) + k / kGroupDepth * kGroupBytes),
        header_(load_bytes<Header>(panel)) {
    for (; k > 0; k -= kChunk) header_.spill += std::popcount(*irregular_++) * kSpillBytes;
    CHITU_UNROLL for (int i = 0; i < kSpillLead; ++i) prefetch_spill(i);
  }

  const uint8_t* position() const { return next_; }

  // Call it before each chunk's groups.
  CHITU_INLINE void begin_chunk() { flags_ = *irregular_++; }

  // Writes the next group as a plain panel has it.
  CHITU_INLINE void expand(BFloat16* to) {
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
  Header header_;
  unsigned flags_ = 0;
};

// The commonest, in a sample.
inline void choose_high_bytes(const uint16_t* plain, int count, uint8_t (&chosen)[16]) {
  int seen[256] = {};
  for (int i = 0; i < count; i += 7) ++seen[plain[i] >> 8];
  uint8_t ranked[256];
  std::iota(ranked, ranked + 256, 0);
  const auto worth = [&](int byte) { return seen[byte] + seen[byte ^ 0x80]; };
  std::partial_sort(ranked, ranked + 16, ranked + 256,
                    [&](int a, int b) { return worth(a) > worth(b); });
  std::copy_n(ranked, 16, chosen);
}

// Says whether the group is irregular. Only then does it write to `spill`.
inline bool compress_group(const uint16_t* plain, const uint8_t* high_bytes, uint8_t* to,
                           uint8_t* spill) {
  constexpr int kSize = sizeof(Octets);
  uint8_t high[kGroupWeights];
  for (int at = 0; at < kGroupWeights; at += 8) {  // undoes join_bytes
    const uint16_t* from =
        plain + at / kSize * kSize + at % 16 / 8 * kSize / 2 + at % kSize / 16 * 8;
    for (int i = 0; i < 8; ++i) to[at + i] = from[i], high[at + i] = from[i] >> 8;
  }
  Octets strange{};
  const auto code_of = [&](int at) {
    const auto bytes = load_bytes<Octets>(high + at);
    Octets codes{};
    CHITU_UNROLL for (int code = 1; code < 16; ++code) {
      codes = bytes == high_bytes[code] ? Octets{} + uint8_t(code) : codes;
    }
    strange |= look_up(high_bytes, codes) ^ bytes;
    return codes;
  };
  for (int at = 0; at < kSpillBytes; at += kSize) {
    const Words pairs = Words(code_of(at)) | Words(code_of(kSpillBytes + at)) << 4;
    store_bytes(to + kGroupWeights + at, pairs);
  }
  if (reduce_max(Words(strange) != 0 ? splat(1) : Floats{}) == 0) return false;
  std::copy_n(high, kSpillBytes, to + kGroupWeights);
  std::copy_n(high + kSpillBytes, kSpillBytes, spill);
  return true;
}

// Compresses plain panels into zeroed memory. `spill` needs room for every group, and this gives
// the bytes of it that were used. The panels can be read once `attach_spill` has said where those
// are.
inline int64_t compress_panels(const uint16_t* plain, int panels, int depth, uint8_t* to,
                               uint8_t* spill) {
  int64_t used = 0;
  for (; panels > 0; --panels) {
    Header header{};
    choose_high_bytes(plain, depth * kPanel, header.high_bytes);
    store_bytes(to, header);
    uint8_t* const irregular = to + sizeof(Header);
    to += header_bytes(depth);
    for (int g = 0; g < depth / kGroupDepth; ++g, plain += kGroupWeights, to += kGroupBytes) {
      if (!compress_group(plain, header.high_bytes, to, spill + used)) continue;
      irregular[g / 8] |= 1 << g % 8, used += kSpillBytes;
    }
  }
  return used;
}

inline void attach_spill(uint8_t* panel, int panels, int depth, const uint8_t* spill) {
  for (; panels > 0; --panels, panel += compressed_bytes(depth)) {
    store_bytes(panel + offsetof(Header, spill), spill);
    for (int i = 0; i < depth / kChunk; ++i) {
      spill += std::popcount(panel[sizeof(Header) + i]) * kSpillBytes;
    }
  }
}

// The most rows whose sums, for a whole panel, leave registers to expand it in.
constexpr int kFusedRows = kHasAmx       ? kStripRows<BFloat16>
                           : kHasPairDot ? 12
                                         : std::min(10, kTileRows * 2 * kLanes / kPanel);

// Advances the sums by one group.
template <int kRows>
CHITU_INLINE void accumulate_group(Floats (&sums)[kRows][kPanel / kLanes],
                                   const StripElement<BFloat16>* strip, Expander& weights) {
  alignas(64) BFloat16 group[kGroupWeights];  // the compiler keeps it in registers
  weights.expand(group);
  accumulate<BFloat16>(sums, strip, group);
  accumulate<BFloat16>(sums, strip + 2, group + 2 * kPanel);
}

// One strip times a whole panel, which goes from memory to the sums without a stop.
template <int kRows>
void multiply_compressed_rows(const StripElement<BFloat16>* strip, const uint8_t* panel, int depth,
                              Rows out, Prefetch& prefetch) {
  Prefetch ahead = prefetch;
  Expander weights(panel, depth, 0);
  Floats sums[kRows][kPanel / kLanes] = {};
  for (; depth > 0; depth -= kChunk, strip += kRows * kChunk) {
    weights.begin_chunk();
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += kGroupDepth) {
      ahead.fetch<kGroupBytes / 64>();
      accumulate_group(sums, strip + k, weights);
    }
  }
  each_sum(sums, [&](Floats& sum, int r, int c) { store(out[r] + c, sum); });
  prefetch = ahead;
}

// The same on AMX, which reads only from memory and waits for what was just stored there. So the
// expanding keeps a chunk ahead.
inline void multiply_compressed_on_amx(int rows, const StripElement<BFloat16>* strip,
                                       const uint8_t* panel, int depth, Rows out,
                                       Prefetch& prefetch) {
  with_amx_sums(rows, [&](auto sums) {
    alignas(64) BFloat16 chunks[2][kChunk * kPanel];
    Prefetch ahead = prefetch;
    Expander weights(panel, depth, 0);
    sums.clear();
    for (int i = 0, count = depth / kChunk; i <= count; ++i) {
      if (i < count) weights.begin_chunk();
      for (int k = 0; k < kChunk && i < count; k += kGroupDepth) {
        ahead.fetch<kGroupBytes / 64>();
        weights.expand(chunks[i % 2] + k * kPanel);
      }
      if (i > 0) sums.add(strip + (i - 1) * kChunk * rows, chunks[(i - 1) % 2]);
    }
    sums.store(out.data, out.stride);
    prefetch = ahead;
  });
}

template <class... Args>
CHITU_INLINE void multiply_compressed_strip(int rows, Args&&... args) {
  if constexpr (kHasAmx) {
    multiply_compressed_on_amx(rows, args...);
  } else {
    with_constant<kFusedRows>(rows, [&]<int kRows>() { multiply_compressed_rows<kRows>(args...); });
  }
}

}  // namespace chitu
