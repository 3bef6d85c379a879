// The parameters of the kernels for groups. torch_reduce_ops/_operators/groups/cpu.py packs them.
#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

// The input is seen as (outer, length, inner), and its middle dim is divided into `groups` groups.
// The result is contiguous, with the shape (lines.outer, groups, lines.inner). Any size may be 0.
struct GroupParams {
  Recipe recipe;  // Which reduction to compute, and its dtypes.
  Lines lines;    // The input's sizes and strides.
  int64_t groups;
  int64_t wide;  // 1 if the inner dim is contiguous and long enough to vectorize along, else 0.

  bool has_results() const { return lines.outer > 0 && groups > 0 && lines.inner > 0; }
};

}  // namespace redux::cpu
