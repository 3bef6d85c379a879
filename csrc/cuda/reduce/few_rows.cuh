// A small input of aligned rows, where the time is all latency: a block to a row, in one round.
// Each line of code or parameters that a launch touches first misses its cache, so this has no
// loop, and reads few parameters. That saves 0.6 us over `long_rows`.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

constexpr int kFewRowsVectors = 2, kMaxFewRowsThreads = 1024;

// A row has at most two chunks, whose tree is also their fold. Row r's result goes to out[r].
template <class R>
__global__ void __launch_bounds__(kMaxFewRowsThreads)
    few_rows(const __grid_constant__ FamilyArgs<FewRowsParams> p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  __shared__ Acc shared[kWarp];
  const int lane = threadIdx.x % kWarp, length = p.family.length;
  const int first = ((threadIdx.x - lane) * kFewRowsVectors + lane) * kPerVector<Element>;
  const char* row = p.input + blockIdx.x * p.family.stride_bytes;
  const Recipe recipe = p.family.recipe;
  wait_for_previous_launch();
  let_next_launch_start();

  Vector vectors[kFewRowsVectors];
#pragma unroll
  for (int i = 0; i < kFewRowsVectors; ++i) {
    const int at = first + i * kWarp * kPerVector<Element>;
    vectors[i] = at < length ? load_aligned(row + at * sizeof(Element)) : repeated(R::padding());
  }
  Acc accs[kFewRowsVectors];
#pragma unroll
  for (int i = 0; i < kFewRowsVectors; ++i) {
    accs[i] = butterfly<R>(reduce_words<R>(vectors[i], first + i * kWarp * kPerVector<Element>));
  }
  const Acc total = block_tree<R, kWarp>(combine_tree<R>(accs), shared);
  if (threadIdx.x == 0) R::store(p.out, blockIdx.x, total, recipe, length);
}

}  // namespace redux::cuda
