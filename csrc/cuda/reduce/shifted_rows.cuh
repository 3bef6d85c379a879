// Rows that start anywhere, or lie in several runs. The rows of a block are cut into slices of
// two vectors, which its threads take in turn, so that few lanes idle whatever the length.
#pragma once

#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

using Slice = Words<8>;
constexpr int kSliceBytes = sizeof(Slice);
constexpr int kSlicesInFlight = 2;

// Where order and place do not matter, each run is padded to whole slices.
template <class R>
constexpr bool kPadsRuns = !R::kOrdered && !R::kIndexed;

// Completes the first `bytes` of a slice that crosses into later runs. `read` is what it has so
// far.
template <class Element>
REDUX_DEVICE void read_next_runs(Slice& slice, int bytes, Request read, const Geometry& g,
                                 const Reader& reader) {
  const int run_bytes = smaller<int64_t>(g.run_length * sizeof(Element), kSliceBytes);
#pragma unroll 1
  while (read.to < min(bytes, kSliceBytes)) {
    const char* address = read.address + (g.run_stride - g.run_length) * sizeof(Element);
    read = {address, min(read.to + run_bytes, bytes), read.to};
    Slice rest[1];
    reader.anywhere<Element>(rest, {read});
    slice = splice(slice, rest[0], read.from);
  }
}

template <class R>
REDUX_DEVICE void pad_tail(Slice& slice, const uint64_t (&mask)[4]) {
  const Slice padding = repeated<typename R::Element, 8>(R::padding());
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t kept = mask[i / 2] >> (i % 2 * 32);
    slice.word[i] = (slice.word[i] & kept) | (padding.word[i] & ~kept);
  }
}

// A block takes one split of several rows. An ordered split is at most a chunk.
template <class R, bool kInRuns>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    shifted_rows(const __grid_constant__ FamilyArgs<ShiftedRowsParams> p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kSize = sizeof(Element), kLength = kSliceBytes / kSize;
  const Geometry& g = p.geometry;
  const Slices& f = p.family.slices;

  const auto [group, split] = p.task(blockIdx.x);
  const int64_t first_row = group * f.rows_per_block, start = split * p.splits.length;
  const int rows = smaller(f.rows_per_block, p.rows - first_row),
            bytes = p.split_length(split) * kSize;
  const int lanes = f.per_subtree, shift = log2_of(lanes), per_row = f.per_row.value;
  const int count = ((bytes - 1) / kSliceBytes >> shift) + 1;
  const int slots = (rows - 1) * per_row + (count << shift);
  const auto row_address = p.rows_from<Element>(first_row);
  Acc* subtrees = shared_memory<Acc>();
  const Reader reader = p.reader();
  if (!begin_launch(p)) return;

#pragma unroll 1
  for (int done = 0; done < slots; done += kSlicesInFlight * blockDim.x) {
    const int first = done + threadIdx.x;
    Request wanted[kSlicesInFlight];
    int left[kSlicesInFlight];
    int64_t places[kSlicesInFlight];
#pragma unroll
    for (int i = 0; i < kSlicesInFlight; ++i) {
      const int slot = first + i * blockDim.x;
      const auto [row, slice] = divide(slot, f.per_row);
      const char* address = row_address(row);
      places[i] = start + uint32_t(slice * kLength);
      left[i] = slot < slots ? bytes - slice * kSliceBytes : 0;
      wanted[i] = {address + start * kSize + uint32_t(slice * kSliceBytes), left[i]};
      if constexpr (kInRuns) {
        const auto [run, at] = divide(places[i], p.family.padded_run_length);
        const int in_run = smaller<int64_t>(g.run_length - at, kLength) * kSize;
        wanted[i] = {address + (run * g.run_stride + at) * kSize, min(left[i], in_run)};
        if constexpr (kPadsRuns<R>) {
          left[i] = wanted[i].to;
        } else if (in_run < min(left[i], kSliceBytes)) {
          prefetch(address + (run + 1) * g.run_stride * kSize);
        }
      }
    }
    Slice slices[kSlicesInFlight];
    reader.anywhere<Element>(slices, wanted);

    Acc accs[kSlicesInFlight];
#pragma unroll
    for (int i = 0; i < kSlicesInFlight; ++i) {
      if constexpr (kInRuns && !kPadsRuns<R>) {
        read_next_runs<Element>(slices[i], left[i], wanted[i], g, reader);
      }
      if (left[i] < kSliceBytes) pad_tail<R>(slices[i], p.family.tail_mask);
      accs[i] = reduce_words<R>(slices[i], places[i]);
      if (left[i] <= 0) accs[i] = R::identity();
    }
    warp_reduce<R>(accs, lanes);
#pragma unroll
    for (int i = 0; i < kSlicesInFlight; ++i) {
      const int slot = first + i * blockDim.x;
      if ((first & (lanes - 1)) == 0 && slot < slots) subtrees[slot >> shift] = accs[i];
    }
  }
  finish_rows<R>(p, first_row, rows, split, count, 1,
                 [&](int row) { return subtrees + row * (per_row >> shift); });
}

}  // namespace redux::cuda
