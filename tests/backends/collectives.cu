// A kernel for test_collectives.py. It sums a row, an element to a thread, with the warp's, the
// block's or the cluster's reduction, and writes the total that every thread got.
#include "cuda/collectives/block.cuh"
#include "cuda/collectives/cluster.cuh"

using namespace redux;
using namespace redux::cuda;

__global__ void sum_row(const float* row, float* totals, int warps_per_chunk) {
  __shared__ float subtrees[8 * kWarp];
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  float total = warp_reduce<Add<float>>(row[thread]);
  if (gridDim.x > 1) {
    __shared__ ClusterReduce::Memory memory;
    const ClusterReduce reduce{memory, Cluster(gridDim.x), int(gridDim.x)};
    const int warps = gridDim.x * blockDim.x / kWarp;
    reduce.open(warps);
    sync_cluster();
    reduce.add(thread / kWarp, total);
    total = reduce.total<Add<float>, 8>(0, warps);
  } else if (blockDim.x > kWarp) {
    total = block_reduce<Add<float>>(total, subtrees, warps_per_chunk);
  }
  totals[thread] = total;
}

extern "C" const char* run(const float* row, float* totals, int blocks, int warps, int per_chunk) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(warps * kWarp), 0, nullptr, &cluster, blocks > 1};
  return error_message(cudaLaunchKernelEx(&config, sum_row, row, totals, per_chunk));
}
