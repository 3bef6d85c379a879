// The host functions that launch three of the row operators' kernels: "row", "long_row" and
// "strip". params.h compares them, kernel.cuh defines them, and the files in instances/ compile
// them.
#include "common/launcher.h"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {
namespace {

constexpr int kStaticSharedBytes = 5 << 10;  // No row kernel declares more.
// To exceed either of these limits, a kernel must opt in with `cudaFuncSetAttribute`.
constexpr int kDefaultSharedBytes = 48 << 10, kPortableClusterBlocks = 8;

// Lets a kernel use all the shared memory that a block may have. Asking only for this launch's size
// would race with other host threads, which launch the same kernel with other sizes.
void allow_all_shared_memory(const void* kernel) {
  int device = 0, bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       bytes - kStaticSharedBytes);
}

template <class Params, RowsKernel kKernel>
const char* launch_rows(const Params& params, void* const* addresses, void* stream) {
  const rows::Rows& rows = params.rows;
  const void* kernel = rows.element == Scalar::kF16    ? find_rows_kernel<Half>(kKernel, rows)
                       : rows.element == Scalar::kBF16 ? find_rows_kernel<BFloat16>(kKernel, rows)
                                                       : find_rows_kernel<float>(kKernel, rows);
  if (params.config.cluster_blocks > kPortableClusterBlocks) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  }
  if (params.config.shared_bytes + kStaticSharedBytes > kDefaultSharedBytes) {
    allow_all_shared_memory(kernel);
  }
  return launch_row_kernel(kernel, params, addresses, stream);
}

template <class Params, RowsKernel kKernel>
constexpr Launcher kLauncher = unpacking<Params, launch_rows<Params, kKernel>>;

const RegisterLauncher row("row", kLauncher<RowParams, RowsKernel::kRow>);
const RegisterLauncher long_row("long_row", kLauncher<LongRowParams, RowsKernel::kLongRow>);
const RegisterLauncher strip("strip", kLauncher<StripParams, RowsKernel::kStrip>);

}  // namespace
}  // namespace redux::cuda
