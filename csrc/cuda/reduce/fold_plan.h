// Plans the fold that follows a reduction whose rows are split, for every family. No choice here
// changes a bit of the result. The numbers were tuned on an H100.
//
// Usually there are two launches: the family's kernel reads the input, and `fold` (fold.cuh)
// combines its partials. For a few very long ordered rows, the fold's serial additions take long
// enough to be worth hiding, which gains 14%. Then `concurrent_fold` (concurrent_fold.cuh) is
// launched first and runs beside the reading kernel, and the last fold only adds what remains.
//
// Terms:
// - A split is the part of a long row that one block reduces, and a partial is its total. A fold is
//   the launch that combines each row's partials.
// - A family is the kernel for one sort of layout, such as short rows or columns.
// - A reduction is ordered if it must add its chunks of 8192 elements one by one, as a sum of
//   floats must (docs/order.md). It is indexed if it is an argmax or an argmin.
#pragma once

#include "cuda/reduce/params.h"

namespace redux::cuda {

constexpr int64_t kMostConcurrentFoldRows = 32, kShortestConcurrentFoldRow = 1024 * kChunk;

inline int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }
inline int log2_up(int64_t n) { return n <= 1 ? 0 : 64 - __builtin_clzll(n - 1); }
inline int64_t next_power_of_two(int64_t n) { return int64_t(1) << log2_up(n); }

// What planning needs to know of a reducer.
struct ReducerTraits {
  int64_t element_bytes, accumulator_bytes;
  bool ordered, indexed;
};

struct FoldPlan {
  FoldParams params;
  LaunchConfig last, concurrent;  // `concurrent` is launched only if `is_concurrent`.
  bool is_concurrent;
  int64_t scratch_bytes;  // Zero if the rows are not split, and so need no fold.
};

// Plans the fold of `rows` rows of `length` elements, whose splits have `split_length` elements.
// All three must be positive. If an ordered row has several splits, `split_length` must be a power
// of two from 256 to 8192, so that one warp can combine a chunk's partials.
inline FoldPlan plan_fold(int64_t rows, int64_t length, int64_t split_length,
                          const ReducerTraits& traits, int64_t multiprocessors, Pdl pdl) {
  const int64_t splits = ceil_div(length, split_length);
  const int64_t per_chunk =
      traits.ordered ? smaller(kChunk / split_length, next_power_of_two(splits)) : 1;

  // A row gets enough threads to load its partials in one round. Blocks are as small as a warp
  // unless larger ones would still fill the GPU.
  const int64_t row_threads = std::clamp<int64_t>(
      next_power_of_two(ceil_div<int64_t>(splits, kFoldLoads)), per_chunk, kMaxThreads);
  const bool fills_the_gpu = rows * row_threads >= kMaxThreads * multiprocessors;
  const int64_t threads = fills_the_gpu ? kMaxThreads : std::max<int64_t>(kWarp, row_threads);
  const int64_t block_rows = threads / row_threads, blocks = ceil_div(rows, block_rows);
  const int64_t shared_bytes = threads * kFoldLoads * traits.accumulator_bytes;
  const LaunchConfig config{blocks,       row_threads, block_rows,          /*block_z=*/1,
                            shared_bytes, pdl,         /*cluster_blocks=*/1};

  // If a fold can load all partials in one round, adding them takes less time than a third launch.
  const bool is_long = splits > kMaxThreads * kFoldLoads && length >= kShortestConcurrentFoldRow;
  const bool is_concurrent =
      pdl != Pdl::kOff && traits.ordered && is_long && rows <= kMostConcurrentFoldRows;

  // Scratch memory holds the partials, and then each row's Progress (fold.cuh).
  int64_t scratch_bytes = splits > 1 ? rows * splits * traits.accumulator_bytes : 0;
  if (is_concurrent)
    scratch_bytes = round_up(scratch_bytes, kProgressBytes) + rows * kProgressBytes;
  return {{per_chunk}, config, config, is_concurrent, scratch_bytes};
}

// Gives the concurrent fold more threads where a chunk has several partials, since polling for
// partials takes the same time however many it fetches. This has been measured only with the
// strided kernel.
inline void widen_polls(FoldPlan& plan, const ReducerTraits& traits) {
  const int64_t per_chunk = plan.params.splits_per_chunk;
  const int64_t threads = smaller<int64_t>(per_chunk * kMaxThreads, kMaxConcurrentFoldThreads);
  plan.concurrent.block_x = threads;
  plan.concurrent.shared_bytes = threads * kFoldLoads / per_chunk * traits.accumulator_bytes;
}

}  // namespace redux::cuda
