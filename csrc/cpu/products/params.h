#pragma once

#include "common/basics.h"

namespace redux::cpu {

// The shared dim is accumulated in runs of this length, whose totals are added from left to right.
constexpr int64_t kRun = 32768;

// `place` is a tensor's among the launcher's buffers, or -1 if there is none.
struct Matrices {
  int64_t place, outer_stride, inner_stride, row_stride, column_stride;

  // Of matrix `index`, where the batch's second dim has `inner` matrices.
  int64_t offset(int64_t index, int64_t inner) const {
    return index / inner * outer_stride + index % inner * inner_stride;
  }
};

struct Product {
  Scalar element;
  int64_t outer, inner, rows, columns, depth;
  Matrices left, right, bias, out;
  double alpha, beta;  // The factors of the product and of the bias.
};

struct ProductParams {
  Product product;
};

}  // namespace redux::cpu
