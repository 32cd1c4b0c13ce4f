// The types that all kernels share, whatever their instruction set. Python owns the memory and has
// checked the shapes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "runtime/pool.h"

#define CHITU_INLINE [[gnu::always_inline]] inline
#define CHITU_UNROLL _Pragma("GCC unroll 16")

namespace chitu {

enum class DType {
  bfloat16,
  float16,
  float32,
  float8_e4m3fn,
  float8_e8m0fnu,
  int8,
  uint2,
  uint3,
  nibble,
  uint5,
  uint6,
  uint7,
  uint8,
  compressed,
};

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // e4m3: no infinities, and 448 at most

enum class Activation { none, sigmoid, silu, gelu, gelu_tanh, relu2, swiglu_oai };

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504088896341f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Calls f<n>(), for n from 1 to kMost.
template <int kMost, class F>
CHITU_INLINE void with_constant(int n, const F& f) {
  [&]<int... i>(std::integer_sequence<int, i...>) {
    ((n == i + 1 ? f.template operator()<i + 1>() : void()), ...);
  }(std::make_integer_sequence<int, kMost>());
}

// Calls f with a value of the element type, which is one of the first three.
template <class F>
CHITU_INLINE auto with_float(DType dtype, const F& f) {
  if (dtype == DType::bfloat16) return f(BFloat16{});
  return dtype == DType::float16 ? f(Float16{}) : f(float{});
}

// Every kernel's first argument: all that may differ between a recording and its replay.
struct Step {
  Pool& pool;
  int rows;

  // Calls body(row) for every row, on several threads if rows of this width are worth it.
  template <class Body>
  void each_row(int width, const Body& body) const {
    const int batch = ceil_div(8192, width);
    pool.run(ceil_div(rows, batch), [&](Task task) {
      const int end = std::min(rows, (task.index + 1) * batch);
      for (int row = task.index * batch; row < end; ++row) body(row);
    });
  }
};

// Activations: [rows, width] in float32.
struct Rows {
  float* data;
  int64_t stride;
  int width;

  float* operator[](int row) const { return data + row * stride; }
  Rows from(int row, int column = 0) const {
    return {(*this)[row] + column, stride, width - column};
  }
};

// Activations cut into heads: [rows, count, width].
struct HeadRows {
  float* data;
  int64_t row_stride, head_stride;
  int count, width;

  float* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
  Rows operator[](int head) const { return {at(0, head), row_stride, width}; }
};

}  // namespace chitu
