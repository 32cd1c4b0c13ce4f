// A panel of floats, which is what tiles multiply and what other formats unpack to.
//
//   panel   [depth][32], or [depth / 2][32][2] in bfloat16
#pragma once

#include "formats/matrix.h"
#include "simd/prefetch.h"

namespace chitu {

template <class T>
constexpr bool kPaired = std::is_same_v<T, BFloat16>;

template <class T>
constexpr int panel_offset(int k, int column) {
  return kPaired<T> ? (k & ~1) * kPanel + 2 * column + (k & 1) : k * kPanel + column;
}

// The first or the second bfloat16 of each word.
CHITU_INLINE Floats of_pairs(Words pairs, bool second) {
  return Floats(second ? pairs & 0xffff0000 : pairs << 16);
}

// Pairs the first, or the second, bfloat16 of each word of a with that of b.
CHITU_INLINE Words pair_up(Words a, Words b, bool second) {
  return second ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
}

// Row k (0 or 1) of the panel, from `column` on.
template <class T>
CHITU_INLINE Floats load_panel(const T* panel, int k, int column) {
  if constexpr (kPaired<T>) {
    return of_pairs(load_bytes<Words>(panel + 2 * column), k);
  } else {
    return load(panel + k * kPanel + column);
  }
}

// Writes `depth` of any matrix's panel, from `from` on, as a panel of P: float, or BFloat16 where
// there are dot products of those.
template <class P>
void unpack_as_stored(const Matrix& w, int panel, int from, int depth, P* to, Prefetch& prefetch);

// The same for the model's inputs from `from` on, wherever `w.order` has put them.
void unpack(const Matrix& w, int panel, int from, int depth, float* to, Prefetch& prefetch);

}  // namespace chitu
