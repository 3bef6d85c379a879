#include "common/launcher.h"
#include "cuda/kernel.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {
namespace {

const char* launch_rows(const RowsParams& params, void* const* buffers, void* stream) {
  const Scalar element = params.rows.element;
  const void* kernel = element == Scalar::kF16    ? find_rows_kernel<Half>(params)
                       : element == Scalar::kBF16 ? find_rows_kernel<BFloat16>(params)
                                                  : find_rows_kernel<float>(params);
  if (params.config.cluster_blocks > 8) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  }
  RowsArgs args{params, {params.rows.places, buffers}};
  return launch(kernel, params.config, &args, stream);
}

struct FoldRowsArgs : FoldRowsParams {
  const float* values;
  float* totals;
};

__global__ void fold_rows_kernel(const __grid_constant__ FoldRowsArgs args) {
  const int64_t column = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  begin_launch(args);
  if (column >= args.width) return;
  float total = 0;
#pragma unroll 16
  for (int64_t chunk = 0; chunk < args.chunks; ++chunk)
    total += args.values[chunk * args.width + column];
  args.totals[column] = total;
}

const char* launch_fold(const FoldRowsParams& params, void* const* buffers, void* stream) {
  FoldRowsArgs args{params, static_cast<const float*>(buffers[0]), static_cast<float*>(buffers[1])};
  return launch(reinterpret_cast<const void*>(fold_rows_kernel), params.config, &args, stream);
}

const RegisterLauncher launcher("rows", unpacking<RowsParams, launch_rows>);
const RegisterLauncher fold_launcher("fold_rows", unpacking<FoldRowsParams, launch_fold>);

}  // namespace
}  // namespace redux::cuda
