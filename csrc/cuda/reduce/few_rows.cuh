// Reduces a small input of aligned rows of up to 32 KiB, where the time is all latency. params.h
// defines the terms.
//
// A block takes one row in a single round: each thread loads two vectors, each warp reduces its 64
// vectors by shuffles, and the warps meet in shared memory.
//
// Each line of code or of parameters that a launch touches first misses its cache. So this kernel
// has no loop, and reads few parameters, which saves 0.6 us over long_rows.cuh. It suits only
// inputs whose blocks all run at once.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

constexpr int kFewRowsVectors = 2, kMaxFewRowsThreads = 1024;

// A row has at most two chunks, so that the tree over them is also their sum from left to right.
// The problem must have only one outer, and row r's result goes to out[r].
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
    accs[i] = butterfly<R>(reduce_words<R>(vectors[i], first + i * kWarp * kPerVector<Element>));
  }
  const Acc total = block_tree<R, kWarp>(combine_tree<R>(accs), warp_totals);
  if (threadIdx.x == 0) R::store(args.out, blockIdx.x, total, recipe, length);
}

}  // namespace redux::cuda
