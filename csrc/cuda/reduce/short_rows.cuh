// Reduces aligned rows of up to 32 vectors.
//
// A group of lanes, whose size is a power of two, takes a row: each lane loads one vector, and
// shuffles combine them. One load per thread would leave memory idle, so each group has
// kRowsPerGroup rows in flight. With rows of four vectors:
//
//   lane       0  1  2  3    4  5  6  7   ...   28 29 30 31
//   load 0    |   row 0   | |   row 1   | ...  |   row 7   |
//   load 1    |   row 8   | |   row 9   | ...  |   row 15  |
//
// It needs no shared memory and no barrier. But it shuffles several times for every vector, so
// longer rows go to long_rows.cuh.
//
// Terms:
// - A row is all the elements that are reduced to one result.
// - A vector is 16 bytes. A row is aligned if it starts and ends at multiples of 16 bytes.
// - `R` is the reducer (common/reducers.h), which defines the operation.
#pragma once

#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

constexpr int kRowsPerGroup = 4;

// blockDim.x lanes make a group, blockDim.y groups make a warp, and a block has blockDim.z warps.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocksFor64Registers)
    short_rows(const __grid_constant__ ReduceArgs args) {
  using Element = typename R::Element;
  const int lane = threadIdx.x, lanes = blockDim.x, groups = blockDim.y;
  const int64_t warp = int64_t(blockIdx.x) * blockDim.z + threadIdx.z;
  const int64_t first_row = warp * (groups * kRowsPerGroup) + threadIdx.y;
  const int rows_left = smaller<int64_t>(args.rows - first_row, groups * kRowsPerGroup);
  const bool in_row = lane * kPerVector<Element> < int(args.geometry.length);
  const Reader reader = args.reader();  // Loads the input with a policy for the L2 cache.

  const char* addresses[kRowsPerGroup];
#pragma unroll
  for (int i = 0; i < kRowsPerGroup; ++i) {
    addresses[i] = args.row_address<Element>(first_row + i * groups) + lane * kVectorBytes;
  }
  begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
  Vector vectors[kRowsPerGroup];
#pragma unroll
  for (int i = 0; i < kRowsPerGroup; ++i) {
    // A lane with nothing to load keeps a vector full of an element that changes no result.
    vectors[i] = repeated(R::padding());
    if (in_row && i * groups < rows_left) vectors[i] = reader.aligned(addresses[i]);
  }

  typename R::Acc totals[kRowsPerGroup];
#pragma unroll
  for (int i = 0; i < kRowsPerGroup; ++i) {
    // This reduces one vector's elements. Only argmax and argmin use their index in the row.
    totals[i] = reduce_words<R>(vectors[i], /*first_index=*/lane * kPerVector<Element>);
  }
  warp_reduce<R>(totals, lanes);

  // Lanes store different rows, so that the warp's results are written in few instructions.
#pragma unroll 1
  for (int i = lane; i < kRowsPerGroup && i * groups < rows_left; i += lanes) {
    auto total = totals[0];
#pragma unroll
    for (int j = 1; j < kRowsPerGroup; ++j) {
      if (i == j) total = totals[j];
    }
    args.store_result<R>(first_row + i * groups, total);
  }
}

}  // namespace redux::cuda
