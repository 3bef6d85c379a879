#include "cuda/find_kernel.cuh"

namespace redux::cuda {
template const void* find_kernel<int16_t>(ReduceKernel, const Recipe&);
}
