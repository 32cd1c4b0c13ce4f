// The low-bit formats. Each is a traits struct with
//
//   kDType, kBits     which codes it reads, and their width in the bit planes
//   a constructor     from the matrix's Scales
//   level(quad, i)    the level of the code in byte i of each lane, whatever bits are above it
//
// A new one needs a header, a place in this list, and a DType that bindings.cpp names.
#pragma once

#include "formats/float8.h"
#include "formats/integer.h"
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

}  // namespace chitu
