// Combines the partials of each row: the tree within a chunk, then the chunks from left to right.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

// This loop is the one serial step of a long sum, so the next values are fetched meanwhile.
template <class A>
REDUX_DEVICE typename A::Acc fold_in_order(typename A::Acc total, const typename A::Acc* chunks,
                                           int count) {
  constexpr int kBatch = 16;
  int done = 0;
  if (count >= 4 * kBatch) {
    struct alignas(16) Batch {
      typename A::Acc value[kBatch];
    };
    const Batch* batches = reinterpret_cast<const Batch*>(chunks);
    const int last = count / kBatch - 1;
    Batch current = batches[0];
#pragma unroll 4
    for (int index = 0; index <= last; ++index) {
      const Batch next = batches[min(index + 1, last)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) total = A::combine(total, current.value[i]);
      current = next;
    }
    done = (last + 1) * kBatch;
  }
#pragma unroll 4
  for (; done < count; ++done) total = A::combine(total, chunks[done]);
  return total;
}

// Adds the first `splits` of a round of partials to thread 0's total. Thread t of the row holds
// partials t, t + blockDim.x, ...
template <class A>
REDUX_DEVICE typename A::Acc fold_round(typename A::Acc total, typename A::Acc (&accs)[kFoldLoads],
                                        int splits, int per_chunk) {
  auto* chunks = shared_memory<typename A::Acc>() + threadIdx.y * blockDim.x * kFoldLoads;
  const int thread = threadIdx.x, shift = log2_of(per_chunk);
  warp_reduce<A>(accs, per_chunk);
  __syncthreads();
  if ((thread & (per_chunk - 1)) == 0) {
#pragma unroll
    for (int i = 0; i < kFoldLoads; ++i) chunks[(i * blockDim.x + thread) >> shift] = accs[i];
  }
  __syncthreads();
  return thread == 0 ? fold_in_order<A>(total, chunks, (splits + per_chunk - 1) >> shift) : total;
}

// What `concurrent_fold` has done of a row. One for each row follows the partials.
template <class Acc>
struct alignas(kProgressBytes) Progress {
  int64_t splits;
  Acc total;

  static REDUX_DEVICE Progress& of(const ReduceArgs& p, int64_t row) {
    const int64_t before =
        ceil_div<int64_t>(p.rows * p.splits.count * sizeof(Acc), sizeof(Progress));
    return static_cast<Progress*>(p.partials)[before + row];
  }
};

// Block: (a power of two of threads to a row, at least `per_chunk`; rows). With kRest, a block has
// one row, and goes on from its Progress.
template <class A, bool kRest>
__global__ void __launch_bounds__(kMaxThreads)
    fold(const __grid_constant__ FamilyArgs<FoldParams> p) {
  using Acc = typename A::Acc;
  const int thread = threadIdx.x, threads = blockDim.x, round = threads * kFoldLoads;
  const int64_t wanted = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t row = smaller(wanted, p.rows - 1), count = p.splits.count;
  const Acc* partials = static_cast<Acc*>(p.partials) + row * count + thread;
  let_next_launch_start();
  fetch_into_cache(p);
  wait_for_previous_launch();

  Progress<Acc> start{0, A::identity()};
  if constexpr (kRest) start = Progress<Acc>::of(p, row);
  Acc total = start.total;
#pragma unroll 1
  for (int64_t first = start.splits; first < count; first += round) {
    const int splits = smaller<int64_t>(round, count - first);
    Acc accs[kFoldLoads];
#pragma unroll
    for (int i = 0; i < kFoldLoads; ++i) {
      accs[i] = i * threads + thread < splits ? partials[first + i * threads] : A::identity();
    }
    if constexpr (A::kOrdered) {
      total = fold_round<A>(total, accs, splits, p.family.splits_per_chunk);
    } else {
      total = A::combine(total, combine_tree<A>(accs));
    }
  }
  if constexpr (!A::kOrdered) {
    total = warp_reduce<A>(total, min(threads, kWarp));
    const int warps = threads / kWarp;
    if (warps > 1)
      total = block_reduce<A>(total, shared_memory<Acc>() + threadIdx.y * warps, warps);
  }
  if (thread == 0 && row == wanted) p.store_result<A>(row, total);
}

}  // namespace redux::cuda
