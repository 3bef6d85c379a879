// The parameters of the CPU's scan. torch_reduce_ops/_operators/scan/cpu.py packs them.
#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

struct ScanParams {
  Recipe recipe;  // Says which sum to compute, and the dtypes of its elements and its result.
  // The input's shape, as (outer, length, inner), and its strides. The scan runs along `length`.
  // The result is contiguous, and has the same shape.
  Lines lines;
  // A flag: the `inner` dim is contiguous, and long enough for SIMD vectors to lie along it.
  int64_t wide;
};

}  // namespace redux::cpu
