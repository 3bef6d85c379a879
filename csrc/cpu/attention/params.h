// The parameters of the CPU's attention. torch_reduce_ops/_operators/attention/problem.py has the
// same structs, and says more about each field.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

// The strides of a tensor's first three dims, in elements. A row is one query or one key. The last
// dim is contiguous, except in the mask. A dim that is broadcast has the stride 0.
struct Strides {
  int64_t batch, head, row;

  int64_t offset_of(int64_t batch_index, int64_t head_index, int64_t row_index) const {
    return batch_index * batch + head_index * head + row_index * row;
  }
};

// Says where each sequence lies.
struct Sequences {
  int64_t number, is_packed;
  int64_t queries, keys;            // The rows of the query tensor and of the key tensor.
  int64_t most_queries, most_keys;  // No sequence may have more than these.
  Scalar index_element;             // The dtype of the offsets, the lengths and the pages.
  int64_t page_size, table_width;   // Both are 0 without a page table.
};

// Says which keys a query sees.
struct Visibility {
  int64_t is_causal;
  int64_t left, right;         // The sides of the window.
  Scalar mask_element;         // A boolean mask has kU8.
  int64_t mask_column_stride;  // The mask's stride from key to key.
};

// Says how the product of a query and a key becomes a weight.
struct Weighting {
  double scale;
  double softcap;  // 0 if there is none.
  Scalar sinks_element;
  int64_t dropout_threshold;  // A weight whose hash is below this is dropped,
  double dropout_factor;      // and the others are multiplied by this.
};

struct Attention {
  Scalar element;      // The dtype of the queries, keys and values, the result and their gradients.
  int64_t heads;       // The number of query heads.
  int64_t group_size;  // How many heads of queries share one head of keys and values.
  // `head_size` is the last dim of the queries and keys, and `value_size` is that of the values.
  int64_t head_size, value_size;
  Sequences sequences;
  Visibility visibility;
  Weighting weighting;
  int64_t backward;  // 1 for the backward pass, and 0 for the forward pass.
  Strides query, key, value, out, statistics, mask, sinks, seeds;
  // `grad` is the gradient of `out`.
  Strides grad, statistics_grad, query_grad, key_grad, value_grad;
};

struct AttentionParams {
  Attention attention;
};

}  // namespace redux::cpu
