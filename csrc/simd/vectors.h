// The vector types. An instruction set's header defines kLanes, and then includes this.
#pragma once

#include <bit>
#include <cstring>
#include <type_traits>

#include "runtime/types.h"

namespace chitu {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Octets = uint8_t __attribute__((vector_size(4 * kLanes)));  // a whole vector of bytes

CHITU_INLINE Floats splat(float x) { return x - Floats{}; }

CHITU_INLINE Ints lane_numbers() {
  return []<int... i>(std::integer_sequence<int, i...>) {
    return Ints{i...};
  }(std::make_integer_sequence<int, kLanes>());
}

// The first `bytes` of a vector, and zeros after them.
template <class V>
CHITU_INLINE V load_bytes(const void* from, int bytes = sizeof(V)) {
  V v;
  if (bytes >= int(sizeof v)) [[likely]] {
    std::memcpy(&v, from, sizeof v);
    return v;
  }
  V part{};
  if (bytes > 0) std::memcpy(&part, from, bytes);
  return part;
}

template <class V>
CHITU_INLINE void store_bytes(void* to, V v, int bytes = sizeof(V)) {
  if (bytes >= int(sizeof v)) [[likely]] {
    std::memcpy(to, &v, sizeof v);
  } else if (bytes > 0) {
    const V part = v;
    std::memcpy(to, &part, bytes);
  }
}

}  // namespace chitu
