// Any processor: the compiler lowers vectors of 4 lanes to whatever it has.
#pragma once

namespace chitu {

constexpr int kLanes = 4;

// This many rows of two accumulators, with their operands, fill the registers.
constexpr int kTileRows = 5;

// Panels that a thread reads at once, for a few rows: see gemm/multi_panel.cpp.
constexpr int kMaxPanels = 1;

// Whether these, in portable.h, take an instruction or a few.
constexpr bool kHasPairDot = false;       // pair_dot_add
constexpr bool kHasQuadDot = false;       // quad_dot_add
constexpr bool kHasByteLookUp = false;    // look_up on bytes. Without it, nothing is compressed
constexpr bool kHasByteMatrices = false;  // byte_matrix_add

// Whether quad_dot_add takes both its factors as signed.
constexpr bool kQuadDotIsSigned = false;

}  // namespace chitu

#include "simd/vectors.h"
