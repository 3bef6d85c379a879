#include "cuda/reduce/find_kernel.cuh"

namespace redux::cuda {
template FoundKernel find_kernel_of<int32_t>(ReduceKernel, const Recipe&);
}
