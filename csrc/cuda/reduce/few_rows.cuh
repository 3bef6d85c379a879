// Reduces a small input of aligned rows of up to 32 KiB, whose time is set by latency and not by
// bandwidth.
//
// A block takes one row in a single round: each thread loads two vectors, each warp reduces its 64
// vectors by shuffles, and the warps' totals are combined through shared memory.
//
// A launch's first access to each cache line of code or of parameters is a miss. So this kernel has
// no loop, and reads few parameters, which saves 0.6 us over long_rows.cuh. It suits only inputs
// whose blocks all run at once.
//
// Terms:
// - A vector is 16 bytes. A row is aligned if it starts and ends at multiples of 16 bytes.
// - `R` is the reducer (common/reducers.h), which defines the operation.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

constexpr int kFewRowsVectors = 2, kMaxFewRowsThreads = 1024;

// Sums of floats must add chunks of 8192 elements from left to right (docs/order.md). Such a row
// has at most two chunks here, so one binary tree over the row gives the same bits. The rows must
// be evenly spaced (`geometry.outer` is 1), and row r's result goes to out[r].
template <class R>
__global__ void __launch_bounds__(kMaxFewRowsThreads)
    few_rows(const __grid_constant__ FamilyArgs<FewRowsParams> args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  __shared__ Acc warp_totals[kWarp];
  const int lane = threadIdx.x % kWarp, length = args.family.length;
  const int first = ((threadIdx.x - lane) * kFewRowsVectors + lane) * kPerVector<Element>;
  const char* row = args.input + blockIdx.x * args.family.stride_bytes;
  const Recipe recipe = args.family.recipe;
  wait_for_previous_launch();
  let_next_launch_start();

  Vector vectors[kFewRowsVectors];
#pragma unroll
  for (int i = 0; i < kFewRowsVectors; ++i) {
    const int index = first + i * kWarp * kPerVector<Element>;
    vectors[i] =
        index < length ? load_aligned(row + index * sizeof(Element)) : repeated(R::padding());
  }
  Acc accs[kFewRowsVectors];
#pragma unroll
  for (int i = 0; i < kFewRowsVectors; ++i) {
    accs[i] = butterfly<R>(
        reduce_words<R>(vectors[i], /*first_index=*/first + i * kWarp * kPerVector<Element>));
  }
  const Acc total = block_tree<R, kWarp>(combine_tree<R>(accs), warp_totals);
  if (threadIdx.x == 0) R::store(args.out, blockIdx.x, total, recipe, length);
}

}  // namespace redux::cuda
