// Reduces aligned rows of 16 KiB to 1 MiB with one thread block cluster per row (sm_90 and later).
//
// One block would take such a row in many rounds, and splitting it would need a second launch to
// combine the parts. A cluster takes it in one round of one launch. Each warp reduces one tile of 4
// KiB, as in long_rows.cuh, and sends the total to the shared memory of the cluster's first block,
// which finishes the row.
//
// Setting up a cluster takes time, so this pays only where there are too few rows to fill the GPU
// with one block per row, or the rows are very long.
//
// Terms:
// - A vector is 16 bytes. A row is aligned if it starts and ends at multiples of 16 bytes.
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
// - The fixed order (docs/order.md) combines each chunk of 8192 elements as a binary tree, and then
//   the chunks from left to right. A subtree is one node of that tree with the elements below it.
#pragma once

#include "cuda/collectives/cluster.cuh"
#include "cuda/reduce/fold.cuh"
#include "cuda/reduce/long_rows.cuh"

namespace redux::cuda {

constexpr int kClusterVectorsPerLane = 8;
constexpr int kMaxClusterThreads = 1024;

// The cluster's first block must have a thread for each tile.
template <class R>
__global__ void __launch_bounds__(kMaxClusterThreads, 1)
    cluster_rows(const __grid_constant__ ReduceArgs args) {
#if __CUDA_ARCH__ >= 900
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kTile = kWarp * kClusterVectorsPerLane * kPerVector<Element>;
  // The first block combines the tiles in trees of kPerTree, which are chunks if R is ordered.
  constexpr int kPerTree = R::kOrdered ? kChunk / kTile : kWarp;
  const int thread = threadIdx.x, lane = thread % kWarp, length = args.geometry.length;
  const int row = __clusterIdx().x, rank = __clusterRelativeBlockIdx().x;
  const int tile = (rank * blockDim.x + thread) / kWarp, tiles = ceil_div(length, kTile);
  const char* address = args.row_address<Element>(row);
  const Reader reader = args.reader();  // Loads the input with a policy for the L2 cache.
  Acc* tree_totals = shared_memory<Acc>();
  const int tree_count = ceil_div(tiles, kPerTree);
  Acc* tile_totals = tree_totals + tree_count;
  __shared__ uint64_t barrier;
  const Inbox<Acc> inbox(&barrier);
  inbox.open(tiles);
  sync_cluster();
  begin_launch(args);  // Waits for the previous kernel, and lets the next one start.

  const int offset = tile * kTile + lane * kPerVector<Element>;
  Acc total =
      reduce_tile<R, kClusterVectorsPerLane>(reader, address, /*start=*/0, length, offset, kWarp);
  if constexpr (!R::kOrdered) total = warp_reduce<R>(total, kWarp);

  if (lane == 0 && tile < tiles) inbox.send(tile_totals + tile, total, /*block=*/0);
  if (rank > 0) return;

  // In the first block, thread t takes tile t. Whole warps enter, so that all lanes shuffle.
  if (thread - lane < tiles) {
    inbox.await();
    total = warp_reduce<R>(thread < tiles ? tile_totals[thread] : R::identity(), kPerTree);
    if (thread % kPerTree == 0 && thread < tiles) tree_totals[thread / kPerTree] = total;
  }
  __syncthreads();
  if (thread >= kWarp) return;
  if constexpr (R::kOrdered) {
    total = fold_in_order<R>(R::identity(), tree_totals, tree_count);
  } else {
    total = warp_reduce<R>(thread < tree_count ? tree_totals[thread] : R::identity(), tree_count);
  }
  if (thread == 0) args.store_result<R>(row, total);
#endif
}

}  // namespace redux::cuda
