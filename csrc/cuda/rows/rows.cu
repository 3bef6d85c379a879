#include "common/launcher.h"
#include "cuda/kernel.cuh"
#include "cuda/rows/arguments.h"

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

const RegisterLauncher launcher("rows", unpacking<RowsParams, launch_rows>);

}  // namespace
}  // namespace redux::cuda
