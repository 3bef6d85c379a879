// Combines the partials of each row: the tree within a chunk, then the chunks from left to right.
#pragma once

#include "cuda/reduce_params.cuh"

namespace redux::cuda {

constexpr int kFoldLoads = 8;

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

// Block: (a power of two of threads to a row, at least `per_chunk`; rows). A launch that stops
// short of the row's end leaves the running total in its last partial, for the next to start from.
template <class A>
__global__ void __launch_bounds__(kMaxThreads) fold(const __grid_constant__ ReduceParams p) {
  using Acc = typename A::Acc;
  const int thread = threadIdx.x, threads = blockDim.x;
  const int64_t wanted = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t row = smaller(wanted, p.rows.value - 1);
  Acc* partials = static_cast<Acc*>(p.partials) + row * p.pieces.count + p.pieces.first;
  const int64_t count = row == wanted ? p.pieces.covered.value : 0;
  const int round = threads * kFoldLoads;
  Acc* shared = shared_memory<Acc>() + threadIdx.y * round;
  let_next_launch_start();
  wait_for_previous_launch();

  Acc total = p.pieces.first > 0 && count > 0 ? partials[-1] : A::identity();
#pragma unroll 1
  for (int64_t first = 0; first < p.pieces.covered.value; first += round) {
    Acc accs[kFoldLoads];
#pragma unroll
    for (int i = 0; i < kFoldLoads; ++i) {
      const int64_t piece = first + i * threads + thread;
      accs[i] = piece < count ? partials[piece] : A::identity();
    }
    if constexpr (A::kOrdered) {
      const int per_chunk = p.pieces.per_chunk, shift = __ffs(per_chunk) - 1;
      combine_lanes<A>(accs, per_chunk);
      __syncthreads();
      if ((thread & (per_chunk - 1)) == 0) {
#pragma unroll
        for (int i = 0; i < kFoldLoads; ++i) shared[(i * threads + thread) >> shift] = accs[i];
      }
      __syncthreads();
      if (thread == 0 && count > 0) {
        const int pieces = smaller<int64_t>(round, count - first);
        total = fold_in_order<A>(total, shared, (pieces + per_chunk - 1) >> shift);
      }
    } else {
      total = A::combine(total, combine_tree<A>(accs));
    }
  }
  if constexpr (!A::kOrdered) {
    total = combine_lanes<A>(total, min(threads, kWarp));
    if (threads > kWarp) {
      if (thread % kWarp == 0) shared[thread / kWarp] = total;
      __syncthreads();
      const int warps = threads / kWarp;
      total = combine_lanes<A>(thread < warps ? shared[thread] : A::identity(), warps);
    }
  }

  if (thread > 0 || count == 0) return;
  if (p.pieces.first + count == p.pieces.count) {
    p.store_result<A>(row, total);
  } else {
    partials[count - 1] = total;
  }
}

}  // namespace redux::cuda
