// Weights packed into panels: writing them at load, and reading rows back as embeddings.
#pragma once

#include "kernels/tile.h"
#include "kernels/types.h"

namespace chitu {

// [outputs, inputs] as a checkpoint has it; each of its rows is a column of some panel. A gated
// matrix has `outputs` gate rows and then as many value rows, and each panel holds 16 of both.
struct Matrix {
  void* data;  // zeros where padded
  DType dtype;
  int outputs;
  int inputs;
  bool gated;

  int depth() const { return round_up(inputs, kChunk); }
  int panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
  int panels() const { return ceil_div(outputs, panel_outputs()); }
  int64_t elements() const { return int64_t(panels()) * depth() * kPanel; }

  template <class T>
  T* panel(int index) const {
    return static_cast<T*>(data) + int64_t(index) * depth() * kPanel;
  }

  // Element k of this row is at panel_offset<T>(k, 0) from here.
  template <class T>
  T* row(int index) const {
    const int output = index % outputs, half = index / outputs * panel_outputs();
    return panel<T>(output / panel_outputs()) + panel_offset<T>(0, half + output % panel_outputs());
  }
};

// Copies `count` rows of the matrix's own type into it. Threads may write different rows at once.
inline void write_rows(const Matrix& matrix, int first, int count, const void* rows) {
  with_element(matrix.dtype, [&]<class T>(T) {
    constexpr int kUnit = kPaired<T> ? 2 : 1;
    const int inputs = matrix.inputs;
    for (int r = 0; r < count; ++r) {
      const T* from = static_cast<const T*>(rows) + int64_t(r) * inputs;
      T* to = matrix.row<T>(first + r);
      int k = 0;
      for (; k + kUnit <= inputs; k += kUnit) {
        std::memcpy(to + k * kPanel, from + k, kUnit * sizeof(T));
      }
      if (k < inputs) to[k * kPanel] = from[k];
    }
  });
}

inline void embed(Step step, const int32_t* tokens, Matrix table, Rows y) {
  with_element(table.dtype, [&]<class T>(T) {
    step.each_row(y.width, [&](int row) {
      const T* from = table.row<T>(tokens[row]);
      for (int k = 0; k < y.width; k += kLanes) {
        T gathered[kLanes];
        for (int i = 0; i < kLanes; ++i) gathered[i] = from[panel_offset<T>(k + i, 0)];
        store(y[row] + k, load(gathered), y.width - k);
      }
    });
  });
}

}  // namespace chitu
