#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

struct GroupParams {
  Recipe recipe;
  Lines lines;
  int64_t groups;
  int64_t wide;  // Whether vectors lie across the lines.
};

}  // namespace redux::cpu
