// The two trees that several kernels share: over a thread's batches, and over shared memory.
#pragma once

#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

// A thread of an ordered reducer takes at most 2^kStackLevels batches.
constexpr int kStackLevels = 3;

// Combines `batch(0, accs)`, `batch(1, accs)`, ... for kWidth columns at once. `batches` is a power
// of two for an ordered reducer.
template <class R, int kWidth, class Batch>
REDUX_DEVICE void combine_batches(typename R::Acc (&totals)[kWidth], int batches, Batch batch) {
  using Acc = typename R::Acc;
  if constexpr (R::kOrdered) {
    // A binary counter: stack[level] is a finished subtree of 2^level batches.
    Acc stack[kStackLevels][kWidth] = {};
#pragma unroll 1
    for (int index = 0; index < batches; ++index) {
      batch(index, totals);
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
      batch(index, accs);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) totals[i] = R::combine(totals[i], accs[i]);
    }
  }
}

constexpr int kSubtreesPerLane = 8;

// Calls `store(row, total)` for each of `rows` rows. Row r has `count` subtrees, at most 256, from
// `subtrees(r)` and `step` apart. The block's size is in x alone, and a multiple of a warp.
template <class R, class Subtrees, class Store>
REDUX_DEVICE void combine_subtrees(int rows, int count, int step, Subtrees subtrees, Store store) {
  using Acc = typename R::Acc;
  const int shift = 32 - __clz((count - 1) / kSubtreesPerLane), lanes = 1 << shift;
  const int lane = threadIdx.x & (lanes - 1), left = count - lane * kSubtreesPerLane;
#pragma unroll 1
  for (int slot = threadIdx.x; (slot & -kWarp) < rows << shift; slot += blockDim.x) {
    const int row = slot >> shift;
    const Acc* first = subtrees(min(row, rows - 1)) + lane * kSubtreesPerLane * step;
    Acc accs[kSubtreesPerLane];
#pragma unroll
    for (int i = 0; i < kSubtreesPerLane; ++i) accs[i] = i < left ? first[i * step] : R::identity();
    const Acc total = warp_reduce<R>(combine_tree<R>(accs), lanes);
    if (lane == 0 && row < rows) store(row, total);
  }
}

// So finishes a split of neighbouring rows. The whole block calls this once it has written their
// subtrees.
template <class R, class Subtrees>
REDUX_DEVICE void finish_rows(const ReduceArgs& p, int64_t first_row, int rows, int64_t split,
                              int count, int step, Subtrees subtrees) {
  __syncthreads();
  if (count == 1 && int(p.stores_plainly)) {
#pragma unroll 4
    for (uint32_t row = threadIdx.x; row < uint32_t(rows); row += blockDim.x) {
      p.store_plainly<R>(first_row + row, *subtrees(row));
    }
    return;
  }
  combine_subtrees<R>(rows, count, step, subtrees, [&](int row, typename R::Acc total) {
    p.store_split<R>(first_row + row, split, total);
  });
}

}  // namespace redux::cuda
