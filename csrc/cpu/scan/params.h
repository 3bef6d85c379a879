#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

struct ScanParams {
  Recipe recipe;
  Lines lines;
  int64_t wide;  // Whether vectors lie across the lines.
};

}  // namespace redux::cpu
