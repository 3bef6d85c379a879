// Compiles every reduction kernel for int64 elements. Each type has a file of its own, so that they
// compile in parallel.
#include "cuda/reduce/find_kernel.cuh"

namespace redux::cuda {
template CompiledKernel find_kernel_of<int64_t>(ReduceKernel, const Recipe&);
}
