#pragma once

#include "common/basics.h"

namespace redux::cpu {

enum class Mask : int64_t { kNone, kBoolean, kAdditive };

struct Strides {
  int64_t batch, head, row;
};

struct Attention {
  Scalar element;
  int64_t batch, heads, group, queries, keys, head_size, value_size;
  int64_t reach;  // Query i sees no key from i + reach on.
  double scale;
  Mask masking;
  Scalar mask_element;
  int64_t mask_column;
  Strides mask, query, key, value, out;
  int64_t backward;
  Strides grad, query_grad, key_grad, value_grad;
};

struct AttentionParams {
  Attention attention;
};

}  // namespace redux::cpu
