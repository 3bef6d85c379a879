// The parameters of the CPU's attention. torch_reduce_ops/_operators/attention/problem.py has the
// same structs, and says more about each field.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

// The strides of a tensor's first three dims, in elements. Its last dim is contiguous.
struct Strides {
  int64_t batch, head, row;
};

struct Attention {
  Scalar element;
  int64_t batch, heads;
  int64_t group_size;  // How many heads of queries share one head of keys and values.
  int64_t queries, keys, head_size, value_size;
  int64_t causal_offset;  // Query i sees no key from i + causal_offset on.
  double scale;
  Scalar mask_element;  // A float mask is added to the scores, and a boolean one is kU8.
  int64_t mask_column_stride, backward;
  Strides query, key, value, out, mask, grad, query_grad, key_grad, value_grad;
};

struct AttentionParams {
  Attention attention;
};

}  // namespace redux::cpu
