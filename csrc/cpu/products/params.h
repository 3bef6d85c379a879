#pragma once

#include "common/basics.h"

namespace redux::cpu {

// `place` is a tensor's among the launcher's buffers, or -1 if there is none.
struct Matrices {
  int64_t place, outer_stride, inner_stride, row_stride, column_stride;
};

struct Product {
  Scalar element;
  int64_t outer, inner, rows, columns, depth;
  Matrices left, right, bias, out;
};

struct ProductParams {
  Product product;
};

}  // namespace redux::cpu
