// The two operations on blocks of matrices from which products and attention are built: a copy
// between any two layouts, and a product in the fixed order. T is float or double.
#pragma once

#include <type_traits>

#include "cpu/convert.h"

namespace redux::cpu {

// `multiply` takes columns in whole multiples of this, and holds each in one lane of a vector.
constexpr int64_t kLanes = 8;

// A matrix of any float dtype, without its sizes. Strides are in elements.
struct View {
  void* data;
  Scalar dtype;
  int64_t row_stride, column_stride;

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

// Copies a block, and converts its elements. One of the two is float32, or both are float64.
void copy(View source, View target, int64_t rows, int64_t columns);

// Computes `sums = left * right`, or with `accumulate` adds that to what `sums` holds. Each product
// takes one fused multiply-add, in ascending order of the shared dim, which is `depth` long. All
// three matrices hold T, and the rows of `right` and `sums` are contiguous.
template <class T>
void multiply(View left, View right, View sums, int64_t rows, int64_t columns, int64_t depth,
              bool accumulate);

}  // namespace redux::cpu
