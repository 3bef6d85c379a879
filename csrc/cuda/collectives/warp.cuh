// Reductions across the lanes of a warp. Every lane must call them, and every lane gets the total.
//
// They keep the fixed order (docs/order.md): a binary tree that pairs neighbours first. That is why
// their shuffle offsets ascend, while those of the usual warp reduction descend. A Combiner
// (common/combiners.h) supplies the operation and its identity.
#pragma once

#include "common/combiners.h"
#include "cuda/kernel.cuh"

namespace redux::cuda {

// Returns the value of lane `lane ^ offset`.
template <class T>
REDUX_DEVICE T shuffle_xor(T value, int offset) {
  return __shfl_xor_sync(~0u, value, offset);
}

template <class T>
REDUX_DEVICE Indexed<T> shuffle_xor(Indexed<T> acc, int offset) {
  return {shuffle_xor(acc.value, offset), shuffle_xor(acc.index, offset)};
}

// Reduces each aligned group of `lanes` lanes, for kCount independent rows at once.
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

// Returns the total of this lane's aligned group of `lanes` lanes.
template <class Combiner>
REDUX_DEVICE typename Combiner::Acc warp_reduce(typename Combiner::Acc acc, int lanes = kWarp) {
  typename Combiner::Acc accs[1] = {acc};
  warp_reduce<Combiner>(accs, lanes);
  return accs[0];
}

// Chooses between two 32-bit values without a branch. Given `?:`, the compiler may branch around
// the shuffle that follows.
template <class T>
REDUX_DEVICE T select(bool condition, T if_true, T if_false) {
  return same_bits<T>(__byte_perm(same_bits<uint32_t>(if_true), same_bits<uint32_t>(if_false),
                                  condition ? 0x3210 : 0x7654));
}

// Runs the levels of the tree that join lanes kFrom, 2 * kFrom, ... apart, up to but excluding kTo.
// Unlike `warp_reduce` it is unrolled. With the defaults it reduces the whole warp.
template <class Combiner, int kFrom = 1, int kTo = kWarp>
REDUX_DEVICE typename Combiner::Acc butterfly(typename Combiner::Acc acc) {
#pragma unroll
  for (int offset = kFrom; offset < kTo; offset *= 2)
    acc = Combiner::combine(acc, shuffle_xor(acc, offset));
  return acc;
}

// Returns the total of kCount * 32 values, of which each lane holds every 32nd. At each of the
// first levels a lane hands half of its values to its partner, so it shuffles about once for each
// value, and not five times.
template <class Combiner, int kCount>
REDUX_DEVICE typename Combiner::Acc warp_reduce_striped(typename Combiner::Acc (&accs)[kCount],
                                                        int lane) {
#pragma unroll
  for (int offset = 1; offset < kCount; offset *= 2) {
    const bool upper = lane & offset;
#pragma unroll
    for (int i = 0; i < kCount / offset / 2; ++i) {
      const auto even = accs[2 * i], odd = accs[2 * i + 1];
      accs[i] = Combiner::combine(select(upper, odd, even),
                                  shuffle_xor(select(upper, even, odd), offset));
    }
  }
  // A lane now holds a part of stripe `lane % kCount`.
  return butterfly<Combiner, 1, kCount>(butterfly<Combiner, kCount>(accs[0]));
}

// Returns the total of a row from `count` equal subtrees of it in shared memory. It takes the tree
// over each `per_chunk` of them, and combines those chunks from left to right.
//
// `lane` counts within a group of at least `per_chunk` lanes. Only the lanes below `per_chunk` get
// the total, unless that is a power of two and kAllLanes is set.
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
