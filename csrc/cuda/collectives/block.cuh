// Reductions across the threads of a block, in the fixed order (docs/order.md): a tree within each
// chunk of a row, and the chunks from left to right. Every thread must call them, and every thread
// gets the total.
#pragma once

#include "cuda/collectives/warp.cuh"

namespace redux::cuda {

// Returns the total of a row, given each warp's total. The warps along x hold equal subtrees of the
// row, in order, and `per_chunk` of them, a power of two up to 32, make a chunk. `shared` has room
// for one Acc a warp, and is free again after a barrier.
template <class Combiner>
REDUX_DEVICE typename Combiner::Acc block_reduce(typename Combiner::Acc warp_total,
                                                 typename Combiner::Acc* shared, int per_chunk) {
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = warp_total;
  __syncthreads();
  return reduce_subtrees<Combiner, true>(shared, blockDim.x / kWarp, per_chunk, threadIdx.x);
}

// Does the same with no loop, for a row that is one tree over at most kMostWarps warps. kMostWarps
// is a power of two.
template <class Combiner, int kMostWarps, class Acc = typename Combiner::Acc>
REDUX_DEVICE Acc block_tree(Acc warp_total, Acc* shared) {
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = warp_total;
  __syncthreads();
  const uint32_t warp = threadIdx.x % kMostWarps;
  return butterfly<Combiner, 1, kMostWarps>(warp < blockDim.x / kWarp ? shared[warp]
                                                                      : Combiner::identity());
}

// Reduces each column of a (count, width) array that the block has just written to shared memory.
// Each pass lets a thread combine eight rows in place. The totals end in the first row, where every
// thread may then read them.
template <class Combiner, class Acc = typename Combiner::Acc>
REDUX_DEVICE void reduce_columns(Acc* shared, int count, const SmallDivisor& width) {
  constexpr int kLevels = 3, kGroupRows = 1 << kLevels;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  __syncthreads();
#pragma unroll 1
  for (int stride = width.value; count > 1; stride <<= kLevels) {
    const int groups = (count + kGroupRows - 1) >> kLevels;
#pragma unroll 1
    for (int index = thread; index < groups * int(width.value); index += threads) {
      const auto [group, column] = divide(index, width);
      Acc* const first = shared + group * kGroupRows * stride + column;
      Acc values[kGroupRows];
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i)
        values[i] = i < count - group * kGroupRows ? first[i * stride] : Combiner::identity();
      *first = combine_tree<Combiner>(values);
    }
    count = groups;
    __syncthreads();
  }
}

}  // namespace redux::cuda
