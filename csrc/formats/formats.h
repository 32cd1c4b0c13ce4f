// The low-bit formats. Each is a traits struct with
//
//   kDType, kBits     which codes it reads, and their width in the bit planes
//   a constructor     from the matrix's Scales
//   level(quad, i)    the level of the code in byte i of each lane, whatever bits are above it
//
// A new one needs a header, a place in this list, and a DType that bindings.cpp names.
#pragma once

#include "formats/bit_planes.h"
#include "formats/float8.h"
#include "formats/integer.h"
#include "formats/panel.h"
#include "formats/table.h"

namespace chitu {

template <class... Formats>
struct FormatList {
  // Calls f<Format>(), if there is one for these codes.
  template <class F>
  CHITU_INLINE static void with(DType dtype, const F& f) {
    (void)((dtype == Formats::kDType && (f.template operator()<Formats>(), true)) || ...);
  }
};

using LowBitFormats =
    FormatList<Table, E4M3, Integer<DType::int8, 8, 128>, Integer<DType::uint2, 2>,
               Integer<DType::uint3, 3>, Integer<DType::uint5, 5>, Integer<DType::uint6, 6>,
               Integer<DType::uint7, 7>>;

// Writes a quad as four of depth. affine(i) is for its code number i.
template <class P, class Format, class AffineOf>
CHITU_INLINE void unpack_quad(const Format& format, const uint32_t* chunk, int q, P* to,
                              const AffineOf& affine) {
  const Words quad = BitPlanes<Format::kBits>::template quad<false>(chunk, q);
  CHITU_UNROLL for (int i = 0; i < 4; i += 2) {
    const Floats first = affine(i)(format.level(quad, i));
    const Floats second = affine(i + 1)(format.level(quad, i + 1));
    P* pair = to + (4 * q + i) * kPanel;
    if constexpr (kPaired<P>) {
      store_bytes(pair, make_pairs(first, second));
    } else {
      store(pair, first), store(pair + kPanel, second);
    }
  }
}

}  // namespace chitu
