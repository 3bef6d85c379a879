// A reduction across a block, in the fixed order. Every thread must call it, and gets the total.
#pragma once

#include "cuda/collectives/warp.cuh"

namespace redux::cuda {

// The warps along x hold equal subtrees of a row, in order. `per_chunk` of them, a power of two up
// to 32, make a chunk. `shared` has room for one Acc a warp, and is free again after a barrier.
template <class Combiner>
REDUX_DEVICE typename Combiner::Acc block_reduce(typename Combiner::Acc warp_total,
                                                 typename Combiner::Acc* shared, int per_chunk) {
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = warp_total;
  __syncthreads();
  return reduce_subtrees<Combiner, true>(shared, blockDim.x / kWarp, per_chunk, threadIdx.x);
}

// The same with no loop, for up to kMostWarps, a power of two.
template <class Combiner, int kPerChunk, int kMostWarps, class Acc = typename Combiner::Acc>
REDUX_DEVICE Acc block_reduce(Acc warp_total, Acc* shared) {
  constexpr int kTree = Combiner::kOrdered ? kPerChunk : kMostWarps;
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = warp_total;
  __syncthreads();
  const uint32_t warp = threadIdx.x % kMostWarps;
  const Acc chunk = butterfly<Combiner, 1, kTree>(warp < blockDim.x / kWarp ? shared[warp]
                                                                            : Combiner::identity());
  if constexpr (kTree == kMostWarps) return chunk;
  Acc total = __shfl_sync(~0u, chunk, 0);
#pragma unroll
  for (int first = kTree; first < kMostWarps; first += kTree)
    total = Combiner::combine(total, __shfl_sync(~0u, chunk, first));
  return total;
}

}  // namespace redux::cuda
