#include "cuda/find_kernel.cuh"

namespace redux::cuda {
template const void* find_kernel<int64_t>(ReduceKernel, const Recipe&);
}
