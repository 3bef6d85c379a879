#include "cuda/find_kernel.h"
#include "cuda/reduce_params.cuh"

namespace redux::cuda {
namespace {
__global__ void probe() {}
}  // namespace

cudaError_t launch_reduce(const ReducePlan& plan, const void* input, void* out, void* partials,
                          cudaStream_t stream) {
  const void* kernel = visit_scalar(plan.recipe.element, [&](auto tag) {
    return find_kernel<typename decltype(tag)::type>(plan.kernel, plan.recipe);
  });
  ReduceParams params{plan, static_cast<const char*>(input), out, partials};
  return launch(kernel, plan.shape, &params, stream);
}

cudaError_t query_device(int* architecture, int* cluster_blocks) {
  cudaFuncAttributes attributes{};
  cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
  *architecture = attributes.ptxVersion;
  *cluster_blocks = 1;
  if (error != cudaSuccess || *architecture < 90) return error;
  const Recipe sum{Scalar::kF32, Scalar::kF32, Lift::kSame, Combine::kAdd, Finish::kNone};
  const cudaLaunchConfig_t largest{dim3(8), dim3(1024)};
  return cudaOccupancyMaxPotentialClusterSize(
      cluster_blocks, find_kernel<float>(ReduceKernel::kClusterRows, sum), &largest);
}

}  // namespace redux::cuda
