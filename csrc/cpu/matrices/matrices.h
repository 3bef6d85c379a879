// Blocks of matrices, for matrix products and attention. T is float or double.
#pragma once

#include <type_traits>

#include "cpu/convert.h"

namespace redux::cpu {

// `multiply` takes columns in whole multiples of this.
constexpr int64_t kLanes = 8;

// A matrix of any float dtype. Strides are in elements.
struct View {
  void* data;
  Scalar dtype;
  int64_t row_stride, column_stride;

  View moved(int64_t elements) const {
    return {static_cast<char*>(data) + elements * size_of(dtype), dtype, row_stride, column_stride};
  }
  View from(int64_t row, int64_t column) const {
    return moved(row * row_stride + column * column_stride);
  }
  View transposed() const { return {data, dtype, column_stride, row_stride}; }
};

template <class T>
View view_of(T* data, int64_t row_stride) {
  return {data, kDtype<T>, row_stride, 1};
}

// Converts too. One of the two is float32, or both are float64.
void copy(View from, View to, int64_t rows, int64_t columns);

// `sums = left * right`, or with `carry` added to what `sums` holds, by one fused multiply-add for
// each product, in ascending order. All three hold T. The rows of `right` and `sums` are
// contiguous.
template <class T>
void multiply(View left, View right, View sums, int64_t rows, int64_t columns, int64_t depth,
              bool carry);

}  // namespace redux::cpu
