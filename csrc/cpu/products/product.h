// A batch of matrix products with its addresses, as all of this folder's kernels take it.
#pragma once

#include <utility>

#include "cpu/matrices/tiled.h"
#include "cpu/products/params.h"

namespace redux::cpu {

// The parameters, and the addresses of the launcher's first four buffers.
struct Product : ProductParams {
  void *left_data, *right_data, *bias_data, *out_data;  // An absent bias is null.

  Product(const ProductParams& params, void* const* buffers)
      : ProductParams(params),
        left_data(buffers[0]),
        right_data(buffers[1]),
        bias_data(buffers[2]),
        out_data(buffers[3]) {}

  // Returns the offset, in elements, of the batch's matrix `index` in a tensor with these strides.
  int64_t offset(const MatrixStrides& strides, int64_t index) const {
    return index / inner * strides.outer + index % inner * strides.inner;
  }

  // Returns the batch's matrix `index` in one of the four tensors.
  View matrix(void* data, const MatrixStrides& strides, int64_t index) const {
    return View{data, element, strides.row, strides.column}.moved(offset(strides, index));
  }

  // Turns this product into `out.T = right.T @ left.T`, which writes the same sums to the same
  // memory.
  void transpose() {
    std::swap(rows, columns), std::swap(left, right), std::swap(left_data, right_data);
    for (MatrixStrides* strides : {&left, &right, &bias, &out})
      std::swap(strides->row, strides->column);
  }
};

}  // namespace redux::cpu
