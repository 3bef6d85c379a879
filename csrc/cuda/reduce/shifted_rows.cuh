// Reduces rows that start at any address, or that lie in several runs. This is the general kernel
// for misaligned rows.
//
// A block takes one split of several rows, and cuts them into slices of 32 bytes, counted from each
// row's start. The slices of all its rows are numbered together as slots. Thread t takes slots t, t
// + blockDim.x, and so on, so that few lanes idle whatever the rows' length:
//
//   slot    0   1   2   3   4   5   6   7   8  ...
//          |  row 0    |  row 1    |  row 2    |       with three slices to a row
//
// A thread builds its slice from three aligned loads and a shift (memory/reader.cuh), reduces it,
// and leaves the total in shared memory, where the block finishes each row. The third load and the
// shift are what it costs over the kernels for aligned rows.
//
// Terms:
// - A run is a contiguous part of a row.
// - A split is the part of a row that one block reduces. A short row is a single split.
// - A subtree is an aligned range of a row, a power of two long, that is combined as a binary tree
//   (docs/order.md).
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
#pragma once

#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

using Slice = Words<8>;
constexpr int kSliceBytes = sizeof(Slice);
constexpr int kSlicesInFlight = 2;

// Where neither order nor index matters, each run is padded to whole slices, so that no slice
// crosses from one run to the next.
template <class R>
constexpr bool kPadsRuns = !R::kOrdered && !R::kIndexed;

// Completes the first `bytes` of a slice that crosses into later runs. `request` describes the part
// that has already been loaded. Each further request moves the address on by the gap between runs,
// so that the next run's bytes land at their own offsets in the slice.
template <class Element>
REDUX_DEVICE void read_next_runs(Slice& slice, int bytes, ByteRequest request,
                                 const Geometry& geometry, const Reader& reader) {
  const int run_bytes = smaller<int64_t>(geometry.run_length * sizeof(Element), kSliceBytes);
#pragma unroll 1
  while (request.end < min(bytes, kSliceBytes)) {
    const char* address =
        request.address + (geometry.run_stride - geometry.run_length) * sizeof(Element);
    request = {address, min(request.end + run_bytes, bytes), request.end};
    Slice rest[1];
    reader.anywhere<Element>(rest, {request});
    slice = splice(slice, rest[0], request.begin);
  }
}

// Replaces the bytes of a slice that lie outside `mask` with elements that change no result.
template <class R>
REDUX_DEVICE void pad_tail(Slice& slice, const uint64_t (&mask)[4]) {
  const Slice padding = repeated<typename R::Element, 8>(R::padding());
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t kept = mask[i / 2] >> (i % 2 * 32);
    slice.word[i] = (slice.word[i] & kept) | (padding.word[i] & ~kept);
  }
}

// kInRuns is set for rows that lie in several runs. If R is ordered, a split must be at most 8192
// elements, which is the largest subtree.
template <class R, bool kInRuns>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocksFor64Registers)
    shifted_rows(const __grid_constant__ FamilyArgs<ShiftedRowsParams> args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kItemSize = sizeof(Element), kSliceLength = kSliceBytes / kItemSize;
  const Geometry& geometry = args.geometry;
  const Slices& slicing = args.family.slices;

  const auto [group, split] = args.task(blockIdx.x);
  const int64_t first_row = group * slicing.rows_per_block, start = split * args.splits.length;
  const int rows = smaller(slicing.rows_per_block, args.rows - first_row);
  const int bytes = args.split_length(split) * kItemSize;
  // Each `lanes` neighbouring slices are combined by shuffles into one of a row's subtrees.
  const int lanes = slicing.per_subtree, lane_bits = log2_of(lanes);
  const int per_row = slicing.per_row.value;
  const int subtree_count = ((bytes - 1) / kSliceBytes >> lane_bits) + 1;
  const int slots = (rows - 1) * per_row + (subtree_count << lane_bits);
  const auto row_address = args.rows_from<Element>(first_row);
  Acc* subtrees = shared_memory<Acc>();
  const Reader reader = args.reader();  // Loads the input with a policy for the L2 cache.
  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;

#pragma unroll 1
  for (int done = 0; done < slots; done += kSlicesInFlight * blockDim.x) {
    const int first = done + threadIdx.x;
    // For each slice: where it lies, the bytes from its start to the end of its split (or of its
    // padded run), and its first element's index in the row.
    ByteRequest requests[kSlicesInFlight];
    int bytes_left[kSlicesInFlight];
    int64_t indices[kSlicesInFlight];
#pragma unroll
    for (int i = 0; i < kSlicesInFlight; ++i) {
      const int slot = first + i * blockDim.x;
      const auto [row, slice] = divide(slot, slicing.per_row);
      const char* address = row_address(row);
      indices[i] = start + uint32_t(slice * kSliceLength);
      bytes_left[i] = slot < slots ? bytes - slice * kSliceBytes : 0;
      requests[i] = {address + start * kItemSize + uint32_t(slice * kSliceBytes), bytes_left[i]};
      if constexpr (kInRuns) {
        const auto [run, index_in_run] = divide(indices[i], args.family.padded_run_length);
        const int bytes_in_run =
            smaller<int64_t>(geometry.run_length - index_in_run, kSliceLength) * kItemSize;
        requests[i] = {address + (run * geometry.run_stride + index_in_run) * kItemSize,
                       min(bytes_left[i], bytes_in_run)};
        if constexpr (kPadsRuns<R>) {
          bytes_left[i] = requests[i].end;
        } else if (bytes_in_run < min(bytes_left[i], kSliceBytes)) {
          prefetch(address + (run + 1) * geometry.run_stride * kItemSize);
        }
      }
    }
    Slice slices[kSlicesInFlight];
    reader.anywhere<Element>(slices, requests);

    Acc accs[kSlicesInFlight];
#pragma unroll
    for (int i = 0; i < kSlicesInFlight; ++i) {
      if constexpr (kInRuns && !kPadsRuns<R>) {
        read_next_runs<Element>(slices[i], bytes_left[i], requests[i], geometry, reader);
      }
      if (bytes_left[i] < kSliceBytes) pad_tail<R>(slices[i], args.family.tail_mask);
      accs[i] = reduce_words<R>(slices[i], /*first_index=*/indices[i]);
      if (bytes_left[i] <= 0) accs[i] = R::identity();
    }
    warp_reduce<R>(accs, lanes);
#pragma unroll
    for (int i = 0; i < kSlicesInFlight; ++i) {
      const int slot = first + i * blockDim.x;
      if ((first & (lanes - 1)) == 0 && slot < slots) subtrees[slot >> lane_bits] = accs[i];
    }
  }
  finish_rows<R>(args, first_row, rows, split, subtree_count, /*step=*/1,
                 [&](int row) { return subtrees + row * (per_row >> lane_bits); });
}

}  // namespace redux::cuda
