// Reductions across the lanes of a warp. All 32 lanes must call each function, since they shuffle
// with a full mask.
//
// They keep the fixed order (docs/order.md), in which each chunk of 8192 elements is combined as a
// binary tree that pairs neighbours first, and the chunks are then combined from left to right.
// That is why their shuffle offsets ascend, while those of the usual warp reduction descend. A
// subtree is one node of that tree with the elements below it.
//
// A Combiner (common/combiners.h) supplies the operation, its identity, and the accumulator type
// `Acc`.
#pragma once

#include "common/combiners.h"
#include "cuda/kernel.cuh"

namespace redux::cuda {

// Returns the value of lane `lane ^ offset`.
template <class T>
REDUX_DEVICE T shuffle_xor(T value, int offset) {
  return __shfl_xor_sync(~0u, value, offset);
}

// Does the same for the accumulator of an argmax or argmin, which is a value and its index.
template <class T>
REDUX_DEVICE Indexed<T> shuffle_xor(Indexed<T> acc, int offset) {
  return {shuffle_xor(acc.value, offset), shuffle_xor(acc.index, offset)};
}

// Reduces each aligned group of `lanes` lanes, for kCount independent rows at once. Every lane of a
// group gets its totals in `accs`. `lanes` is at most 32, and is in effect rounded up to a power of
// two.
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

// Combines each lane with the lanes at XOR offsets kFrom, 2 * kFrom, ..., up to but excluding kTo.
// Both are powers of two, and each offset is one level of the tree. Unlike `warp_reduce` it is
// unrolled. With the defaults it reduces the whole warp.
template <class Combiner, int kFrom = 1, int kTo = kWarp>
REDUX_DEVICE typename Combiner::Acc butterfly(typename Combiner::Acc acc) {
#pragma unroll
  for (int offset = kFrom; offset < kTo; offset *= 2)
    acc = Combiner::combine(acc, shuffle_xor(acc, offset));
  return acc;
}

// Returns to every lane the total of kCount stripes, each of which is 32 consecutive values with
// one in each lane: `accs[i]` of lane l is value `32 * i + l`. kCount is a power of two up to 32,
// `Acc` must be 32 bits wide, and `accs` is overwritten.
//
// Reducing each stripe separately would take five shuffles per stripe. Here, at each of the first
// levels, a lane keeps half of its stripes and sends the rest to its partner, which takes about one
// shuffle per stripe. With two stripes:
//
//                    lane 0      lane 1      lane 2      lane 3
//   accs[0]          x0          x1          x2          x3
//   accs[1]          x32         x33         x34         x35
//   after offset 1   x0 + x1     x32 + x33   x2 + x3     x34 + x35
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
  // Each lane holds a part of stripe `lane % kCount`. The inner call finishes each stripe, and the
  // outer call combines the stripes.
  return butterfly<Combiner, 1, kCount>(butterfly<Combiner, kCount>(accs[0]));
}

// Returns the total of a row, given the totals of its `count` consecutive subtrees in shared
// memory. All the subtrees have the same length, and `per_chunk` of them, at most 32, make a chunk.
// `per_chunk` must be a power of two unless it covers all `count` subtrees.
//
// `lane` is the index within a group of at least `per_chunk` lanes. By default, the result is valid
// only in the lanes below `per_chunk`. With kAllLanes it is valid in every lane, and `per_chunk`
// must always be a power of two.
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
