#pragma once

#include "cuda/reduce/params.h"

namespace redux::cuda {

struct FoundKernel {
  const void* function;  // Null if there is no such kernel.
  int64_t argument_bytes;
};

// Each element type is compiled in a file of its own, under instances/, so that a build uses many
// cores.
template <class Element>
FoundKernel find_kernel_of(ReduceKernel kernel, const Recipe& recipe);

// Not inline: each of those files would then compile every type.
FoundKernel find_kernel(ReduceKernel kernel, const Recipe& recipe);

}  // namespace redux::cuda
