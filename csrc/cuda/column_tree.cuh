// The tree down a column, shared by the column kernels: first within a thread, then across the
// threads of a block that differ in y.
#pragma once

#include "cuda/reduce_params.cuh"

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

// Distance in shared memory between a thread's columns; the 4 spreads them over the banks.
REDUX_DEVICE int column_pitch() { return blockDim.x * blockDim.y + 4; }

// Leaves the tree over y in the threads with y == 0.
template <class R, int kWidth>
REDUX_DEVICE void combine_over_y(typename R::Acc (&totals)[kWidth]) {
  auto* mine = shared_memory<typename R::Acc>() + threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (unsigned step = 1; step < blockDim.y; step *= 2) {
    const unsigned place = threadIdx.y & (2 * step - 1);
    if (place == step) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) mine[i * column_pitch()] = totals[i];
    }
    __syncthreads();
    if (place == 0) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        totals[i] = R::combine(totals[i], mine[i * column_pitch() + step * blockDim.x]);
      }
    }
  }
}

}  // namespace redux::cuda
