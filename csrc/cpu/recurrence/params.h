// The parameters of the CPU's kernel for linear attention.
#pragma once

#include "common/recurrence.h"

namespace redux::cpu {

struct RecurrenceParams {
  recurrence::Problem problem;
};

}  // namespace redux::cpu
