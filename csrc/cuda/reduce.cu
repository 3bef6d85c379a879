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

cudaError_t compiled_architecture(int* architecture) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
  *architecture = attributes.ptxVersion;
  return error;
}

}  // namespace redux::cuda
