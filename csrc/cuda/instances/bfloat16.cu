#include "cuda/find_kernel.cuh"

namespace redux::cuda {
template const void* find_kernel<BFloat16>(ReduceKernel, const Recipe&);
}
