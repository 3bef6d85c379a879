// Reductions across the threads of a block. Every thread of the block must call them, and every
// thread gets the total.
//
// They keep the fixed order (docs/order.md): each chunk of 8192 elements of a row is combined as a
// binary tree, and the chunks from left to right. A subtree is one node of that tree with the
// elements below it. A Combiner (common/combiners.h) supplies the operation and the accumulator
// type `Acc`.
#pragma once

#include "cuda/collectives/warp.cuh"

namespace redux::cuda {

// Returns the total of a row, given each warp's total. The warps along x hold consecutive subtrees
// of the row, all of the same length. `per_chunk` warps make a chunk, and it is a power of two up
// to 32.
//
// `shared` needs room for one Acc per warp. Other warps may still be reading it on return, so call
// __syncthreads() before writing to it again.
template <class Combiner>
REDUX_DEVICE typename Combiner::Acc block_reduce(typename Combiner::Acc warp_total,
                                                 typename Combiner::Acc* shared, int per_chunk) {
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = warp_total;
  __syncthreads();
  return reduce_subtrees<Combiner, /*kAllLanes=*/true>(shared, blockDim.x / kWarp, per_chunk,
                                                       threadIdx.x);
}

// Does the same as `block_reduce` with no loop, for a row that is one tree over at most kMostWarps
// warps. kMostWarps is a power of two up to 32.
template <class Combiner, int kMostWarps, class Acc = typename Combiner::Acc>
REDUX_DEVICE Acc block_tree(Acc warp_total, Acc* shared) {
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = warp_total;
  __syncthreads();
  // Each group of kMostWarps lanes loads all the warps' totals, and reduces them by XOR shuffles.
  const uint32_t warp = threadIdx.x % kMostWarps;
  return butterfly<Combiner, /*kFrom=*/1, kMostWarps>(
      warp < blockDim.x / kWarp ? shared[warp] : Combiner::identity());
}

// Reduces each column of a (count, width) array that the block has just written to shared memory.
// In each pass, a thread combines eight entries of a column into the first of them. With a `count`
// of 20, the first pass leaves totals in rows 0, 8 and 16, and the second combines those. The
// totals end in the first row, where every thread may then read them.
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
