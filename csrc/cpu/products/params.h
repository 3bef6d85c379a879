// The parameters of the CPU's matrix products, which torch_reduce_ops/_operators/products/cpu.py
// packs. Every launcher's buffers are: left, right, bias, out and offsets.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

// In a grouped product, the dim that the offsets cut into groups of varying size. It is kNone in
// any other product.
enum class Ragged : int64_t { kNone, kRows, kDepth };

// The strides of a batch of matrices, in elements. `outer` and `inner` are the batch's two dims.
struct MatrixStrides {
  int64_t outer, inner, row, column;
};

// `out = (left @ right) * alpha + bias * beta`, for each of `outer * inner` matrices. `left` is
// `rows` by `depth`, and `right` is `depth` by `columns`.
struct ProductParams {
  Scalar element;  // The dtype of all four matrices.
  int64_t outer, inner, rows, columns, depth;
  MatrixStrides left, right, bias, out;
  double alpha, beta;
  Ragged ragged;
};

}  // namespace redux::cpu
