// The parameters of the CPU's `sample`. torch_reduce_ops/_operators/sampling/cpu.py packs them.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

// Rows of contiguous logits, with one seed and one position each. The strides are in elements.
struct SampleParams {
  Scalar element;  // float16, bfloat16 or float32.
  int64_t rows;
  int64_t width;
  int64_t row_stride;
  int64_t seed_stride;
  int64_t position_stride;
  double temperature;
};

}  // namespace redux::cpu
