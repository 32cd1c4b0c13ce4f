// What kernels take. Python owns the memory and has checked the shapes.
#pragma once

#include "kernels/vector.h"
#include "pool.h"

namespace chitu {

enum class DType { bfloat16, float16, float32 };

// Calls f with a value of the element type.
template <class F>
CHITU_INLINE void with_element(DType dtype, const F& f) {
  switch (dtype) {
    case DType::bfloat16:
      return f(BFloat16{});
    case DType::float16:
      return f(Float16{});
    case DType::float32:
      return f(float{});
  }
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
};

}  // namespace chitu
