// The two operations from which matrix products and attention are built: a copy between any two
// layouts, and a product that accumulates in a defined order. T is float or double.
#pragma once

#include <type_traits>

#include "cpu/convert.h"

namespace redux::cpu {

// The number of columns that is passed to `multiply` must be a multiple of this. Each column takes
// one lane of a SIMD vector.
constexpr int64_t kLanes = 8;

// A matrix of any float dtype, without its sizes. Strides are in elements.
struct View {
  void* data;
  Scalar dtype;
  int64_t row_stride, column_stride;

  // Returns the view that starts this many elements later in memory.
  View moved(int64_t elements) const {
    return {static_cast<char*>(data) + elements * size_of(dtype), dtype, row_stride, column_stride};
  }
  // Returns the part of the matrix whose first element is at this row and column.
  View from(int64_t row, int64_t column) const {
    return moved(row * row_stride + column * column_stride);
  }
  View transposed() const { return {data, dtype, column_stride, row_stride}; }
};

// Returns the view of a matrix whose rows are contiguous.
template <class T>
View view_of(T* data, int64_t row_stride) {
  return {data, kDtype<T>, row_stride, 1};
}

// Copies a `rows` by `columns` matrix, and converts its elements. Either both views are float64, or
// one is float32 and the other is float32, float16 or bfloat16. They must not overlap.
void copy(View source, View target, int64_t rows, int64_t columns);

// Computes `sums = left @ right` or, with `accumulate`, `sums += left @ right`. `left` is `rows` by
// `depth`, and `right` is `depth` by `columns`. Each result is a chain of fused multiply-adds, in
// ascending order along `depth`. All three matrices must hold T, and the rows of `right` and `sums`
// must be contiguous.
template <class T>
void multiply(View left, View right, View sums, int64_t rows, int64_t columns, int64_t depth,
              bool accumulate);

}  // namespace redux::cpu
