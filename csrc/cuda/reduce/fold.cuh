// The fold is the second launch of a long reduction. The first launch cuts each row into splits,
// one per block, and stores each split's total, which is called a partial. The fold combines each
// row's partials into its result. fold_plan.h plans its launch.
//
// A row's threads load its partials in rounds, kFoldLoads per thread. A sum or a product of floats
// is ordered, which means that it must follow docs/order.md: a binary tree within each chunk of
// 8192 elements, and then the chunks from left to right. So shuffles combine each chunk's partials,
// and then one thread adds the chunks serially. Other reducers use a plain parallel reduction.
//
// `A` is a reducer's Accumulator (common/reducers.h), so reducers that differ only in what they do
// to each element share one kernel.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

// Returns `total` with the `count` chunks added to it one by one. This loop is the one serial step
// of a long sum, so it fetches the next batch from shared memory while it adds the current one.
// `chunks` must be aligned to 16 bytes if there are 64 or more.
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

// Adds the first `splits` partials of one round to `total`, and returns the new total. Only the
// row's thread 0 keeps a total, but the whole block must call this. Thread t holds partials t, t +
// blockDim.x, ... in `accs`. `per_chunk` consecutive partials make a chunk, and it is a power of
// two up to 32.
template <class A>
REDUX_DEVICE typename A::Acc fold_round(typename A::Acc total, typename A::Acc (&accs)[kFoldLoads],
                                        int splits, int per_chunk) {
  auto* chunks = shared_memory<typename A::Acc>() + threadIdx.y * blockDim.x * kFoldLoads;
  const int thread = threadIdx.x, chunk_bits = log2_of(per_chunk);
  warp_reduce<A>(accs, per_chunk);
  __syncthreads();
  if ((thread & (per_chunk - 1)) == 0) {
#pragma unroll
    for (int i = 0; i < kFoldLoads; ++i) chunks[(i * blockDim.x + thread) >> chunk_bits] = accs[i];
  }
  __syncthreads();
  return thread == 0 ? fold_in_order<A>(total, chunks, (splits + per_chunk - 1) >> chunk_bits)
                     : total;
}

// How many of a row's splits `concurrent_fold` has added, and their total. In scratch memory, one
// of these for each row follows the partials.
template <class Acc>
struct alignas(kProgressBytes) Progress {
  int64_t splits;
  Acc total;

  static REDUX_DEVICE Progress& of(const ReduceArgs& args, int64_t row) {
    const int64_t first =
        ceil_div<int64_t>(args.rows * args.splits.count * sizeof(Acc), sizeof(Progress));
    return static_cast<Progress*>(args.partials)[first + row];
  }
};

// blockDim.x threads share a row, and a block takes blockDim.y rows. blockDim.x is a power of two,
// and at least `splits_per_chunk`. With kResumes, a block has one row, and continues from where
// `concurrent_fold` (concurrent_fold.cuh) stopped.
template <class A, bool kResumes>
__global__ void __launch_bounds__(kMaxThreads)
    fold(const __grid_constant__ FamilyArgs<FoldParams> args) {
  using Acc = typename A::Acc;
  const int thread = threadIdx.x, threads = blockDim.x, round_splits = threads * kFoldLoads;
  // Spare threads repeat the last row, so that they reach every shuffle and barrier.
  const int64_t own_row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t row = smaller(own_row, args.rows - 1), count = args.splits.count;
  const Acc* partials = static_cast<Acc*>(args.partials) + row * count + thread;
  let_next_launch_start();
  fetch_into_cache(args);
  wait_for_previous_launch();

  Progress<Acc> start{/*splits=*/0, A::identity()};
  if constexpr (kResumes) start = Progress<Acc>::of(args, row);
  Acc total = start.total;
#pragma unroll 1
  for (int64_t first = start.splits; first < count; first += round_splits) {
    const int splits = smaller<int64_t>(round_splits, count - first);
    Acc accs[kFoldLoads];
#pragma unroll
    for (int i = 0; i < kFoldLoads; ++i) {
      accs[i] = i * threads + thread < splits ? partials[first + i * threads] : A::identity();
    }
    if constexpr (A::kOrdered) {
      total = fold_round<A>(total, accs, splits, args.family.splits_per_chunk);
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
  if (thread == 0 && row == own_row) args.store_result<A>(row, total);
}

}  // namespace redux::cuda
