// The parameters of the CPU's attention. torch_reduce_ops/_operators/attention/problem.py has the
// same structs, and says more about each field.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

// The strides of a tensor's first three dims, in elements. A row is one query or one key. The last
// dim is contiguous, except in the mask.
struct Strides {
  int64_t batch, head, row;
};

struct Attention {
  Scalar element;        // The dtype of every tensor except the mask.
  int64_t batch, heads;  // `heads` counts the heads of the queries.
  int64_t group_size;    // How many heads of queries share one head of keys and values.
  // `head_size` is the last dim of the queries and keys, and `value_size` is that of the values.
  int64_t queries, keys, head_size, value_size;
  // Query i attends only to keys below i + causal_offset. The offset is 1 in a causal call, and
  // `keys` otherwise.
  int64_t causal_offset;
  double scale;
  Scalar mask_element;  // The mask's dtype. A float mask is added to the scores. Bool is kU8.
  // `mask_column_stride` leads from one key to the next. `backward` is 1 for the backward pass, and
  // 0 for the forward pass.
  int64_t mask_column_stride, backward;
  // `grad` is the gradient of `out`. A mask's stride is 0 along a dim where it is broadcast.
  Strides query, key, value, out, mask, grad, query_grad, key_grad, value_grad;
};

struct AttentionParams {
  Attention attention;
};

}  // namespace redux::cpu
