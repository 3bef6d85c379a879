#include "cuda/find_kernel.cuh"

namespace redux::cuda {
template const void* find_kernel<uint8_t>(ReduceKernel, const Recipe&);
}
