// Reductions across a block, in the fixed order. Every thread must call them, and gets the total.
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

// The same with no loop, where the order is one tree over up to kMostWarps, a power of two.
template <class Combiner, int kMostWarps, class Acc = typename Combiner::Acc>
REDUX_DEVICE Acc block_tree(Acc warp_total, Acc* shared) {
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = warp_total;
  __syncthreads();
  const uint32_t warp = threadIdx.x % kMostWarps;
  return butterfly<Combiner, 1, kMostWarps>(warp < blockDim.x / kWarp ? shared[warp]
                                                                      : Combiner::identity());
}

// The tree down each column of a (count, width) array that the block has just written to shared
// memory. The totals replace its first row, and every thread may then read them.
template <class Combiner, class Acc = typename Combiner::Acc>
REDUX_DEVICE void reduce_columns(Acc* shared, int count, const SmallDivisor& width) {
  constexpr int kLevels = 3, kAtOnce = 1 << kLevels;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  __syncthreads();
#pragma unroll 1
  for (int stride = width.value; count > 1; stride <<= kLevels) {
    const int totals = (count + kAtOnce - 1) >> kLevels;
#pragma unroll 1
    for (int at = thread; at < totals * int(width.value); at += threads) {
      const auto [total, column] = divide(at, width);
      Acc* const first = shared + total * kAtOnce * stride + column;
      Acc values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = i < count - total * kAtOnce ? first[i * stride] : Combiner::identity();
      *first = combine_tree<Combiner>(values);
    }
    count = totals;
    __syncthreads();
  }
}

}  // namespace redux::cuda
