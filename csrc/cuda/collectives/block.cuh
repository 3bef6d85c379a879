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

}  // namespace redux::cuda
