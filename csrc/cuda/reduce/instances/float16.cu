// Compiles every reduction kernel for float16 elements. Each type has a file of its own, so that
// they compile in parallel.
#include "cuda/reduce/find_kernel.cuh"

namespace redux::cuda {
template CompiledKernel find_kernel_of<Half>(ReduceKernel, const Recipe&);
}
