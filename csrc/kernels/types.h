// What kernels take. Python owns the memory and has checked the shapes.
#pragma once

#include "kernels/vector.h"
#include "pool.h"

namespace chitu {

enum class DType { bfloat16, float16, float32, float8, int8, nibble, compressed };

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
struct Heads {
  float* data;
  int64_t row_stride, head_stride;
  int count, width;

  float* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
  Rows operator[](int head) const { return {at(0, head), row_stride, width}; }
};

}  // namespace chitu
