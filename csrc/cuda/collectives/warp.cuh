// Reductions across a warp, in the fixed order. Every lane must call them, and gets the total.
#pragma once

#include "common/combiners.h"
#include "cuda/kernel.cuh"

namespace redux::cuda {

template <class T>
REDUX_DEVICE T shuffle_xor(T value, int offset) {
  return __shfl_xor_sync(~0u, value, offset);
}

template <class T>
REDUX_DEVICE Indexed<T> shuffle_xor(Indexed<T> acc, int offset) {
  return {shuffle_xor(acc.value, offset), shuffle_xor(acc.index, offset)};
}

// Over each aligned group of `lanes`, for kCount rows at once. Ascending offsets make the tree pair
// neighbours first.
template <class Combiner, int kCount>
REDUX_DEVICE void warp_reduce(typename Combiner::Acc (&accs)[kCount], int lanes) {
#pragma unroll 1
  for (int offset = 1; offset < lanes; offset *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      accs[i] = Combiner::combine(accs[i], shuffle_xor(accs[i], offset));
    }
  }
}

template <class Combiner>
REDUX_DEVICE typename Combiner::Acc warp_reduce(typename Combiner::Acc acc, int lanes = kWarp) {
  typename Combiner::Acc accs[1] = {acc};
  warp_reduce<Combiner>(accs, lanes);
  return accs[0];
}

// Over `count` equal subtrees of a row, in shared memory: the tree over each `per_chunk` of them,
// then those from left to right. `lane` counts within a group of at least `per_chunk` lanes. Only
// the lanes below `per_chunk` get the total, unless it is a power of two and kAllLanes is set.
template <class Combiner, bool kAllLanes = false>
REDUX_DEVICE typename Combiner::Acc reduce_subtrees(const typename Combiner::Acc* subtrees,
                                                    int count, int per_chunk, int lane) {
  if constexpr (kAllLanes) lane &= per_chunk - 1;
  auto total = Combiner::identity();
#pragma unroll 1
  for (int first = 0; first < count; first += per_chunk) {
    const bool present = lane < per_chunk && first + lane < count;
    const auto subtree = present ? subtrees[first + lane] : Combiner::identity();
    total = Combiner::combine(total, warp_reduce<Combiner>(subtree, per_chunk));
  }
  return total;
}

}  // namespace redux::cuda
