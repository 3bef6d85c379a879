// The steps of a reduction that several kernels share: one thread combining the batches that it
// loads in turn, and a block combining the subtrees that its threads have left in shared memory.
//
// Terms:
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
// - The fixed order (docs/order.md) combines each chunk of 8192 elements as a binary tree, and then
//   the chunks from left to right. A subtree is one node of that tree with the elements below it.
// - A split is the part of a row that one block reduces. A short row is a single split.
#pragma once

#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

// A thread of an ordered reducer takes at most 2^kStackLevels batches.
constexpr int kStackLevels = 3;

// Combines `batches` batches into `totals`, for kWidth columns at once. `reduce_batch(index, accs)`
// must write one batch's total for each column. For an ordered reducer, `batches` must be 1, 2, 4
// or 8.
template <class R, int kWidth, class ReduceBatch>
REDUX_DEVICE void combine_batches(typename R::Acc (&totals)[kWidth], int batches,
                                  ReduceBatch reduce_batch) {
  using Acc = typename R::Acc;
  if constexpr (R::kOrdered) {
    // The tree is built like a binary counter: stack[level] holds a finished subtree of 2^level
    // batches, and each carry merges two subtrees. Batch 3 (binary 11) carries twice, and gives (b0
    // + b1) + (b2 + b3).
    Acc stack[kStackLevels][kWidth] = {};
#pragma unroll 1
    for (int index = 0; index < batches; ++index) {
      reduce_batch(index, totals);
      const int carries = __ffs(~index) - 1;
#pragma unroll
      for (int level = 0; level < kStackLevels; ++level) {
        if (level < carries) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) totals[i] = R::combine(stack[level][i], totals[i]);
        } else if (level == carries) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) stack[level][i] = totals[i];
        }
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) totals[i] = R::identity();
#pragma unroll 1
    for (int index = 0; index < batches; ++index) {
      Acc accs[kWidth];
      reduce_batch(index, accs);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) totals[i] = R::combine(totals[i], accs[i]);
    }
  }
}

constexpr int kSubtreesPerLane = 8;

// Combines the subtrees of each of `rows` rows, and calls `store(row, total)` from one thread. A
// row has `count` subtrees, from 1 to 256, which start at `subtrees_of(row)` and lie `step` apart.
//
// A group of lanes takes each row: every lane combines kSubtreesPerLane subtrees, and shuffles do
// the rest. With 20 subtrees, a group has four lanes, which take 8, 8, 4 and 0 of them. The block
// must be one-dimensional, and a multiple of a warp.
template <class R, class SubtreesOf, class Store>
REDUX_DEVICE void combine_subtrees(int rows, int count, int step, SubtreesOf subtrees_of,
                                   Store store) {
  using Acc = typename R::Acc;
  const int lane_bits = 32 - __clz((count - 1) / kSubtreesPerLane), lanes = 1 << lane_bits;
  const int lane = threadIdx.x & (lanes - 1), remaining = count - lane * kSubtreesPerLane;
  // Whole warps stay in the loop, so that every lane reaches the shuffles.
#pragma unroll 1
  for (int slot = threadIdx.x; (slot & -kWarp) < rows << lane_bits; slot += blockDim.x) {
    const int row = slot >> lane_bits;
    const Acc* first = subtrees_of(min(row, rows - 1)) + lane * kSubtreesPerLane * step;
    Acc accs[kSubtreesPerLane];
#pragma unroll
    for (int i = 0; i < kSubtreesPerLane; ++i)
      accs[i] = i < remaining ? first[i * step] : R::identity();
    const Acc total = warp_reduce<R>(combine_tree<R>(accs), lanes);
    if (lane == 0 && row < rows) store(row, total);
  }
}

// Combines and stores one split of `rows` neighbouring rows, with `combine_subtrees`. The whole
// block calls this once it has written their subtrees to shared memory.
template <class R, class SubtreesOf>
REDUX_DEVICE void finish_rows(const ReduceArgs& args, int64_t first_row, int rows, int64_t split,
                              int count, int step, SubtreesOf subtrees_of) {
  __syncthreads();
  if (count == 1 && int(args.stores_plainly)) {
#pragma unroll 4
    for (uint32_t row = threadIdx.x; row < uint32_t(rows); row += blockDim.x) {
      args.store_plainly<R>(first_row + row, *subtrees_of(row));
    }
    return;
  }
  combine_subtrees<R>(rows, count, step, subtrees_of, [&](int row, typename R::Acc total) {
    args.store_split<R>(first_row + row, split, total);
  });
}

}  // namespace redux::cuda
