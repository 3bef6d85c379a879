// Declares how the launchers find the compiled kernel for a layout (ReduceKernel) and an operation
// (Recipe). The kernels stay out of this header, so that including it compiles none of them.
#pragma once

#include "cuda/reduce/params.h"

namespace redux::cuda {

struct CompiledKernel {
  const void* function;    // Null if there is no such kernel.
  int64_t argument_bytes;  // The size of its one argument.
};

// Returns the kernel for elements of this type. Each type is compiled in a file of its own, under
// instances/, so that a build can use many cores.
template <class Element>
CompiledKernel find_kernel_of(ReduceKernel kernel, const Recipe& recipe);

}  // namespace redux::cuda
