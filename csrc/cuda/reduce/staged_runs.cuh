// Ordered rows that lie in many short runs. Joining two runs in registers would take more
// instructions than memory takes time, so a block copies the runs to shared memory, where a thread
// picks the elements of a slice singly.
#pragma once

#include "cuda/reduce/shifted_rows.cuh"

namespace redux::cuda {

// Cuts its rows as `shifted_rows` does. They are in one outer, and a run is at least a slice long.
// Each staged range holds the same run of all the block's rows.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    staged_runs(const __grid_constant__ FamilyArgs<StagedRunsParams> p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kSize = sizeof(Element), kLength = kSliceBytes / kSize;
  const Geometry& g = p.geometry;
  const StagedRunsParams& f = p.family;

  const auto [group, split] = p.task(blockIdx.x);
  const int64_t first_row = group * f.slices.rows_per_block;
  const auto [first_run, skipped] = divide(split * p.splits.length, f.run_length);
  const int rows = smaller(f.slices.rows_per_block, p.rows - first_row),
            length = p.split_length(split);
  const int runs = divide(int(skipped) + length - 1, f.small_run_length).quotient + 1;
  const int run_bytes = g.run_length * kSize, row_bytes = g.inner_stride * kSize;
  const int pitch = f.staging.pitch, lanes = f.slices.per_subtree, shift = log2_of(lanes);
  const int per_row = f.slices.per_row.value, slots = rows * per_row;
  const char* source = p.input + (first_row * g.inner_stride + first_run * g.run_stride) * kSize;
  char* shared = pinned_shared_memory();
  Acc* subtrees = reinterpret_cast<Acc*>(shared + int(f.staging.bytes));
  if (!begin_launch(p)) return;
  stage(p.bounds(), source, {runs, (rows - 1) * row_bytes + run_bytes, g.run_stride * kSize, pitch},
        f.staging.threads_per_range, shared);
  await_staging();

  // XORing a slice's indices with a constant only swaps siblings in the tree, so it changes no bit.
  // It avoids bank conflicts.
  const int swizzle = kSize == 8 ? threadIdx.x * 2 & 24 : threadIdx.x & 28;
#pragma unroll 1
  for (int slot = threadIdx.x; (slot & -kWarp) < slots; slot += blockDim.x) {
    const auto [row, slice] = divide(min(slot, slots - 1), f.slices.per_row);
    const auto [run, at] = divide(int(skipped) + slice * kLength, f.small_run_length);
    const char* head = shared + misalignment(source) + row * row_bytes + run * pitch + at * kSize;
    const char* tail = head + (pitch - run_bytes);
    const int in_head = run_bytes - at * kSize, left = (length - slice * kLength) * kSize;
    Element elements[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const int offset = i * kSize ^ swizzle;
      elements[i] = *reinterpret_cast<const Element*>((offset < in_head ? head : tail) + offset);
    }
    if (left < kSliceBytes) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if ((i * kSize ^ swizzle) >= left) elements[i] = R::padding();
      }
    }
    const Acc total = warp_reduce<R>(R::reduce(elements, 0), lanes);
    if ((slot & (lanes - 1)) == 0 && slot < slots) subtrees[slot >> shift] = total;
  }
  finish_rows<R>(p, first_row, rows, split, per_row >> shift, 1,
                 [&](int row) { return subtrees + row * (per_row >> shift); });
}

}  // namespace redux::cuda
