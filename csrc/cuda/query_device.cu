#include "cuda/kernel.cuh"

namespace redux::cuda {
namespace {

__global__ void probe() {}

// The probe takes all shared memory, since a real block may need a multiprocessor to itself too.
cudaError_t largest_cluster(int* blocks) {
  int device = 0, bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  const cudaLaunchConfig_t config{dim3(16), dim3(kMaxThreads), size_t(bytes)};
  return cudaOccupancyMaxPotentialClusterSize(blocks, probe, &config);
}

}  // namespace

const char* query_device(int* architecture, int* cluster_blocks) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
  *architecture = attributes.ptxVersion;
  *cluster_blocks = 1;
  return message(*architecture >= 90 ? largest_cluster(cluster_blocks) : error);
}

}  // namespace redux::cuda
