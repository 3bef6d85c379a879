// Aligned rows that one block would take in many rounds. A cluster of blocks takes each in one, and
// needs no second launch to fold it (sm_90 and later).
#pragma once

#include "cuda/collectives/cluster.cuh"
#include "cuda/reduce/fold.cuh"
#include "cuda/reduce/long_rows.cuh"

namespace redux::cuda {

constexpr int kClusterVectorsPerLane = 8;
constexpr int kMaxClusterThreads = 1024;

// Each warp takes one tile, and leaves its subtree in the shared memory of the cluster's first
// block. That block has a thread for each.
template <class R>
__global__ void __launch_bounds__(kMaxClusterThreads, 1)
    cluster_rows(const __grid_constant__ ReduceArgs p) {
#if __CUDA_ARCH__ >= 900
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kTile = kWarp * kClusterVectorsPerLane * kPerVector<Element>;
  constexpr int kPerTree = R::kOrdered ? kChunk / kTile : kWarp;
  const int thread = threadIdx.x, lane = thread % kWarp, length = p.geometry.length;
  const int row = __clusterIdx().x, rank = __clusterRelativeBlockIdx().x;
  const int tile = (rank * blockDim.x + thread) / kWarp, tiles = ceil_div(length, kTile);
  const char* address = p.row_address<Element>(row);
  const Reader reader = p.reader();
  Acc* trees = shared_memory<Acc>();
  const int tree_count = ceil_div(tiles, kPerTree);
  Acc* subtrees = trees + tree_count;
  __shared__ uint64_t barrier;
  const Inbox<Acc> inbox(&barrier);
  inbox.open(tiles);
  sync_cluster();
  begin_launch(p);

  const int offset = tile * kTile + lane * kPerVector<Element>;
  Acc total = reduce_tile<R, kClusterVectorsPerLane>(reader, address, 0, length, offset, kWarp);
  if constexpr (!R::kOrdered) total = warp_reduce<R>(total, kWarp);

  if (lane == 0 && tile < tiles) inbox.send(subtrees + tile, total, 0);
  if (rank > 0) return;

  if (thread - lane < tiles) {
    inbox.await();
    total = warp_reduce<R>(thread < tiles ? subtrees[thread] : R::identity(), kPerTree);
    if (thread % kPerTree == 0 && thread < tiles) trees[thread / kPerTree] = total;
  }
  __syncthreads();
  if (thread >= kWarp) return;
  if constexpr (R::kOrdered) {
    total = fold_in_order<R>(R::identity(), trees, tree_count);
  } else {
    total = warp_reduce<R>(thread < tree_count ? trees[thread] : R::identity(), tree_count);
  }
  if (thread == 0) p.store_result<R>(row, total);
#endif
}

}  // namespace redux::cuda
