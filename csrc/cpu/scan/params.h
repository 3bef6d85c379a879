// The parameters of the CPU's scan. torch_reduce_ops/_operators/scan/cpu.py packs them.
#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

struct ScanParams {
  Recipe recipe;
  Lines lines;   // The input's. The result is contiguous, with the same shape.
  int64_t wide;  // Whether vectors lie along the rows, across the lines.
};

}  // namespace redux::cpu
