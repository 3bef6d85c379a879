// The parameters of the kernels for groups. torch_reduce_ops/_operators/groups/cpu.py packs them.
#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

// The result is contiguous, with the shape (lines.outer, groups, lines.inner). Any size may be 0.
struct GroupParams {
  Recipe recipe;
  Lines lines;  // The input's.
  int64_t groups;
  int64_t wide;  // Whether vectors lie along the rows, across the lines.

  bool has_results() const { return lines.outer > 0 && groups > 0 && lines.inner > 0; }
};

}  // namespace redux::cpu
