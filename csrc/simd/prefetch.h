// Requests weights from memory ahead of their use.
#pragma once

#include "simd/amx.h"

namespace chitu {

constexpr int kPageBytes = 4096;

// The cores that have AMX read a few pages side by side two fifths faster than one after another.
// Only the prefetches need to go in that order.
constexpr int kInterleavedPages = kHasAmx ? 4 : 1;

// Of weights requested from memory and not yet needed.
constexpr int kLeadBytes = kInterleavedPages * kPageBytes;

// A pointer that runs ahead of the product: `step` bytes at a time.
struct Prefetch {
  const char* at;
  int64_t step;

  // kNear asks for the L1 cache in place of the L2.
  template <int kTimes, bool kNear = false>
  CHITU_INLINE void fetch() {
    CHITU_UNROLL for (int i = 0; i < kTimes; ++i, at += step) request<kNear>(at);
  }

  // The same distance, asking for each line once.
  CHITU_INLINE void fetch_lines(int times) {
    const char* line = at + (-uintptr_t(at) & 63);
    for (at += times * step; line < at; line += 64) request(line);
  }

  // Within each run of interleaved pages, the lines take turns among the pages.
  template <bool kNear = false>
  CHITU_INLINE static void request(const char* nominal) {
    const uintptr_t within = uintptr_t(nominal) % kLeadBytes, line = within / 64;
    const uintptr_t interleaved =
        line % kInterleavedPages * kPageBytes + line / kInterleavedPages * 64;
    __builtin_prefetch(kInterleavedPages == 1 ? nominal : nominal - within + interleaved, 0,
                       kNear ? 3 : 2);
  }
};

}  // namespace chitu
