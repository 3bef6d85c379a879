// Reduces ordered rows that lie in many short runs, such as small images that are summed over
// (batch, height, width).
//
// As in shifted_rows.cuh, rows are cut into slices of 32 bytes, and each thread reduces one slice
// at a time. A slot is the number of a slice among all those of the block. But with short runs many
// slices cross from one run to the next, and joining two runs in registers would take longer than
// loading them. So a block first copies the runs to shared memory, where a thread picks the
// elements of its slice one by one.
//
// Terms:
// - A run is a contiguous part of a row.
// - A split is the part of a row that one block reduces. A short row is a single split.
// - A subtree is an aligned range of a row, a power of two long, that is combined as a binary tree
//   (docs/order.md).
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
#pragma once

#include "cuda/reduce/shifted_rows.cuh"

namespace redux::cuda {

// A block takes one split of several rows. Each range that it copies holds the same run of all of
// them. The rows must be evenly spaced (`geometry.outer` is 1), and a run must be at least a slice
// long.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocksFor64Registers)
    staged_runs(const __grid_constant__ FamilyArgs<StagedRunsParams> args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kItemSize = sizeof(Element), kSliceLength = kSliceBytes / kItemSize;
  const Geometry& geometry = args.geometry;
  const StagedRunsParams& family = args.family;

  const auto [group, split] = args.task(blockIdx.x);
  const int64_t first_row = group * family.slices.rows_per_block;
  // The split starts `skipped` elements into its first run.
  const auto [first_run, skipped] = divide(split * args.splits.length, family.run_length);
  const int rows = smaller(family.slices.rows_per_block, args.rows - first_row);
  const int length = args.split_length(split);
  const int runs = divide(int(skipped) + length - 1, family.small_run_length).quotient + 1;
  const int run_bytes = geometry.run_length * kItemSize;
  const int row_bytes = geometry.inner_stride * kItemSize;
  const int pitch = family.staging.pitch, lanes = family.slices.per_subtree;
  const int lane_bits = log2_of(lanes);
  const int per_row = family.slices.per_row.value, slots = rows * per_row;
  const char* source =
      args.input +
      (first_row * geometry.inner_stride + first_run * geometry.run_stride) * kItemSize;
  char* shared = shared_memory_in_register();
  Acc* subtrees = reinterpret_cast<Acc*>(shared + int(family.staging.bytes));
  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;
  stage(args.bounds(), source,
        {runs, (rows - 1) * row_bytes + run_bytes, geometry.run_stride * kItemSize, pitch},
        family.staging.threads_per_range, shared);
  await_staging();

  // XORing a slice's indices with a constant only swaps siblings in the tree, so it changes no bit.
  // It avoids bank conflicts.
  const int swizzle = kItemSize == 8 ? threadIdx.x * 2 & 24 : threadIdx.x & 28;
#pragma unroll 1
  for (int slot = threadIdx.x; (slot & -kWarp) < slots; slot += blockDim.x) {
    const auto [row, slice] = divide(min(slot, slots - 1), family.slices.per_row);
    const auto [run, index_in_run] =
        divide(int(skipped) + slice * kSliceLength, family.small_run_length);
    // The slice's first `head_bytes` are at `head`. The rest are in the next run, and are addressed
    // from `tail` with the same offsets. For example, with runs of 49 floats, slice 6 is elements
    // 48 to 55: the last element of run 0, so `head_bytes` is 4, and then the first seven of run 1.
    const char* head =
        shared + misalignment(source) + row * row_bytes + run * pitch + index_in_run * kItemSize;
    const char* tail = head + (pitch - run_bytes);
    const int head_bytes = run_bytes - index_in_run * kItemSize;
    const int bytes_left = (length - slice * kSliceLength) * kItemSize;
    Element elements[kSliceLength];
#pragma unroll
    for (int i = 0; i < kSliceLength; ++i) {
      const int offset = i * kItemSize ^ swizzle;
      elements[i] = *reinterpret_cast<const Element*>((offset < head_bytes ? head : tail) + offset);
    }
    if (bytes_left < kSliceBytes) {
#pragma unroll
      for (int i = 0; i < kSliceLength; ++i) {
        if ((i * kItemSize ^ swizzle) >= bytes_left) elements[i] = R::padding();
      }
    }
    const Acc total = warp_reduce<R>(R::reduce(elements, /*first=*/0), lanes);
    if ((slot & (lanes - 1)) == 0 && slot < slots) subtrees[slot >> lane_bits] = total;
  }
  finish_rows<R>(args, first_row, rows, split, per_row >> lane_bits, /*step=*/1,
                 [&](int row) { return subtrees + row * (per_row >> lane_bits); });
}

}  // namespace redux::cuda
