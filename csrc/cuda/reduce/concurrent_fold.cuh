// A fold (fold.cuh) that runs at the same time as the kernel that produces its partials.
//
// A sum of floats must add the totals of its chunks of 8192 elements one by one (docs/order.md).
// For a very long row, that takes over half as long as reading them, so this kernel does it while
// they are read. It is launched before the reading kernel, and marks every partial as missing (all
// bits set) before it lets the reading kernel start.
//
// Nothing depends on how far it gets: if no partial comes for a while it stops, and the fold after
// the reading kernel does the rest. So it cannot deadlock, and a partial that happens to have the
// bits of the mark only costs time.
//
// Terms:
// - A split is the part of a long row that one block reduces, and a partial is its total. A fold is
//   the launch that combines each row's partials.
#pragma once

#include "cuda/reduce/fold.cuh"

namespace redux::cuda {

// The kernel gives up after this many consecutive polls that find no new chunk. Each is a trip to
// the L2 cache, of about a microsecond.
constexpr int kMostFruitlessPolls = 128;

// One block of whole warps takes each row. It polls the row's next partials, and adds the whole
// chunks that precede the first missing partial. `A` is the reducer's Accumulator
// (common/reducers.h).
template <class A>
__global__ void __launch_bounds__(kMaxConcurrentFoldThreads)
    concurrent_fold(const __grid_constant__ FamilyArgs<FoldParams> args) {
  using Acc = typename A::Acc;
  constexpr auto kMissing = ~Bits<Acc>(0);
  const int thread = threadIdx.x, threads = blockDim.x, per_chunk = args.family.splits_per_chunk;
  const int64_t count = args.splits.count;
  auto* partials = static_cast<Bits<Acc>*>(args.partials) + blockIdx.x * count;
  __shared__ int present_for_warp[kMaxConcurrentFoldThreads / kWarp];

  wait_for_previous_launch();
  for (int64_t split = thread; split < count; split += threads) {
    store_relaxed(partials + split, kMissing);
  }
  __threadfence();
  __syncthreads();
  let_next_launch_start();

  Progress<Acc> progress{/*splits=*/0, A::identity()};
#pragma unroll 1
  for (int fruitless_polls = 0; progress.splits < count && fruitless_polls < kMostFruitlessPolls;) {
    const int polled = smaller<int64_t>(threads * kFoldLoads, count - progress.splits);
    const volatile Bits<Acc>* own_partials = partials + progress.splits + thread;
    Acc accs[kFoldLoads];
#pragma unroll
    for (int i = 0; i < kFoldLoads; ++i) {
      accs[i] = i * threads + thread < polled ? same_bits<Acc, Bits<Acc>>(own_partials[i * threads])
                                              : A::identity();
    }
    // `present` becomes the number of partials that can be added. With 4 per chunk, if partial 10
    // is the first that is missing, it is 8.
    int present = polled;
#pragma unroll
    for (int i = kFoldLoads - 1; i >= 0; --i) {
      if (same_bits<Bits<Acc>>(accs[i]) == kMissing) present = (i * threads + thread) & -per_chunk;
    }
    using Least = Extreme<int32_t, /*kGreatest=*/false>;
    present = block_reduce<Least>(warp_reduce<Least>(present), present_for_warp, threads / kWarp);

    progress.total = fold_round<A>(progress.total, accs, present, per_chunk);
    progress.splits += present;
    fruitless_polls = present > 0 ? 0 : fruitless_polls + 1;
    __syncthreads();  // A poll made while thread 0 adds would be stale by the time it is used.
  }
  if (thread == 0) Progress<Acc>::of(args, blockIdx.x) = progress;
}

}  // namespace redux::cuda
