#pragma once

#include "cuda/launch.h"

namespace redux::cuda {

// Null if there is no such kernel. Each element type is compiled in a file of its own, under
// instances/, so that a build uses many cores.
template <class Element>
const void* find_kernel(ReduceKernel kernel, const Recipe& recipe);

}  // namespace redux::cuda
