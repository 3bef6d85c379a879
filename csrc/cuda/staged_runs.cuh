// Ordered rows that lie in many short runs. Joining two runs in registers would take more
// instructions than memory takes time, so a block copies the runs to shared memory, where a thread
// picks the elements of a segment singly.
#pragma once

#include "cuda/shifted_rows.cuh"
#include "cuda/staging.cuh"

namespace redux::cuda {

// Covers its rows as `shifted_rows` does. They are in one outer, and `tile.down` is a run's length,
// which is at least a segment's. A staged stretch has the same run of each.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    staged_runs(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kSize = sizeof(Element), kLength = kSegmentBytes / kSize;
  const Geometry& g = p.geometry;

  const auto [group, piece] = p.item(blockIdx.x);
  const int64_t first_row = group * p.tile.rows;
  const auto [first_run, skipped] = divide(piece * p.pieces.length, p.period);
  const int rows = smaller(p.tile.rows, p.rows - first_row), length = p.piece_length(piece);
  const int runs = divide(int(skipped) + length - 1, p.tile.down).quotient + 1;
  const int run_bytes = g.run_length * kSize, row_bytes = g.inner_stride * kSize;
  const int pitch = p.slab.pitch, lanes = p.tile.depth, shift = log2_of(lanes);
  const int across = p.tile.across.value, slots = rows * across;
  const char* source = p.input + (first_row * g.inner_stride + first_run * g.run_stride) * kSize;
  char* shared = pinned_shared_memory();
  Acc* subtrees = reinterpret_cast<Acc*>(shared + int(p.slab.bytes));
  if (!begin_launch(p)) return;
  stage(p, source, {runs, (rows - 1) * row_bytes + run_bytes, g.run_stride * kSize, pitch}, shared);
  await_staging();

  // The tree is the same if a segment's places are XORed with a constant. That spreads the lanes
  // over the banks.
  const int turn = kSize == 8 ? threadIdx.x * 2 & 24 : threadIdx.x & 28;
#pragma unroll 1
  for (int slot = threadIdx.x; (slot & -kWarp) < slots; slot += blockDim.x) {
    const auto [row, segment] = divide(min(slot, slots - 1), p.tile.across);
    const auto [run, at] = divide(int(skipped) + segment * kLength, p.tile.down);
    const char* head = shared + misalignment(source) + row * row_bytes + run * pitch + at * kSize;
    const char* tail = head + (pitch - run_bytes);
    const int in_head = run_bytes - at * kSize, left = (length - segment * kLength) * kSize;
    Element elements[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const int offset = i * kSize ^ turn;
      elements[i] = *reinterpret_cast<const Element*>((offset < in_head ? head : tail) + offset);
    }
    Acc total;
    if (left >= kSegmentBytes) {
      total = R::reduce(elements, 0);
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if ((i * kSize ^ turn) >= left) elements[i] = R::padding();
      }
      total = R::reduce(elements, 0);
    }
    total = combine_lanes<R>(total, lanes);
    if ((slot & (lanes - 1)) == 0 && slot < slots) subtrees[slot >> shift] = total;
  }
  finish_rows<R>(p, first_row, rows, piece, across >> shift, 1,
                 [&](int row) { return subtrees + row * (across >> shift); });
}

}  // namespace redux::cuda
