#include "cuda/reduce/find_kernel.cuh"

namespace redux::cuda {
template FoundKernel find_kernel_of<BFloat16>(ReduceKernel, const Recipe&);
}
