// Finds out what this build can do on the current GPU, by asking the CUDA runtime about an empty
// kernel. launch.h describes the answers.
#include "cuda/kernel.cuh"

namespace redux::cuda {
namespace {

__global__ void probe() {}

// Finds the most blocks that fit in a cluster. The probe asks for all shared memory, since a real
// block may need a multiprocessor to itself too.
cudaError_t largest_cluster(int* blocks) {
  int device = 0, shared_bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  const cudaLaunchConfig_t config{dim3(16), dim3(kMaxThreads), size_t(shared_bytes)};
  return cudaOccupancyMaxPotentialClusterSize(blocks, probe, &config);
}

}  // namespace

const char* query_device(int* architecture, int* cluster_blocks) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
  *architecture = attributes.ptxVersion;
  *cluster_blocks = 1;
  return error_message(*architecture >= 90 ? largest_cluster(cluster_blocks) : error);
}

}  // namespace redux::cuda
