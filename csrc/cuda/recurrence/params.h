// The parameters of the CUDA kernel for linear attention.
#pragma once

#include "common/recurrence.h"
#include "cuda/launch.h"

namespace redux::cuda {

struct RecurrenceParams {
  LaunchConfig config;
  recurrence::Problem problem;
};

}  // namespace redux::cuda
