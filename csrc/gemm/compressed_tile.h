// The tile that expands compressed weights as it multiplies them.
#pragma once

#include "formats/compressed.h"
#include "gemm/tile.h"

namespace chitu {

// The most rows whose sums, for a whole panel, leave registers to expand it in.
constexpr int kFusedRows = kHasAmx       ? kPackedRows<BFloat16>
                           : kHasPairDot ? 12
                                         : std::min(10, kTileRows * 2 * kLanes / kPanel);

// Advances the sums by one group.
template <int kRows>
CHITU_INLINE void accumulate_group(Floats (&sums)[kRows][kPanel / kLanes],
                                   const PackedElement<BFloat16>* packed, Expander& weights) {
  alignas(64) BFloat16 group[kGroupWeights];  // the compiler keeps it in registers
  weights.expand(group);
  accumulate<BFloat16>(sums, packed, group);
  accumulate<BFloat16>(sums, packed + 2, group + 2 * kPanel);
}

// One row tile times a whole panel, which goes from memory to the sums without a stop.
template <int kRows>
void multiply_compressed_rows(const PackedElement<BFloat16>* packed, const uint8_t* panel,
                              int depth, Rows out, Prefetch& prefetch) {
  Prefetch ahead = prefetch;
  Expander weights(panel, depth, 0);
  Floats sums[kRows][kPanel / kLanes] = {};
  for (; depth > 0; depth -= kChunk, packed += kRows * kChunk) {
    weights.begin_chunk();
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += kGroupDepth) {
      ahead.fetch<kGroupBytes / 64>();
      accumulate_group(sums, packed + k, weights);
    }
  }
  each_sum(sums, [&](Floats& sum, int r, int c) { store(out[r] + c, sum); });
  prefetch = ahead;
}

// The same on AMX, which reads only from memory and waits for what was just stored there. So the
// expanding keeps a chunk ahead.
inline void multiply_compressed_on_amx(int rows, const PackedElement<BFloat16>* packed,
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
      if (i > 0) sums.add(packed + (i - 1) * kChunk * rows, chunks[(i - 1) % 2]);
    }
    sums.store(out.data, out.stride);
    prefetch = ahead;
  });
}

template <class... Args>
CHITU_INLINE void multiply_compressed_tile(int rows, Args&&... args) {
  if constexpr (kHasAmx) {
    multiply_compressed_on_amx(rows, args...);
  } else {
    with_constant<kFusedRows>(rows, [&]<int kRows>() { multiply_compressed_rows<kRows>(args...); });
  }
}

}  // namespace chitu
