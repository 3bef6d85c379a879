// Rows that start anywhere, or lie in several runs. The rows of a block are cut into segments of
// two packs, which its threads take in turn, so that few lanes idle whatever the length.
#pragma once

#include "cuda/trees.cuh"

namespace redux::cuda {

using Segment = Words<8>;
constexpr int kSegmentBytes = sizeof(Segment);
constexpr int kSegmentsInFlight = 2;

// Where order and place do not matter, each run is padded to whole segments.
template <class R>
constexpr bool kPadsRuns = !R::kOrdered && !kIsIndexed<typename R::Acc>;

// Completes the first `bytes` of a segment, of which `read` was what lay in its first run.
template <class Element>
REDUX_DEVICE void read_next_runs(Segment& segment, int bytes, Wanted read, const Geometry& g,
                                 const Reader& reader) {
  const int run_bytes = smaller<int64_t>(g.run_length * sizeof(Element), kSegmentBytes);
#pragma unroll 1
  while (read.to < min(bytes, kSegmentBytes)) {
    const char* address = read.address + (g.run_stride - g.run_length) * sizeof(Element);
    read = {address, min(read.to + run_bytes, bytes), read.to};
    Segment rest[1];
    reader.anywhere<Element>(rest, {read});
    segment = splice(segment, rest[0], read.from);
  }
}

template <class R>
REDUX_DEVICE void pad_tail(Segment& segment, const uint64_t (&mask)[4]) {
  const Segment padding = repeated<typename R::Element, 8>(R::padding());
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t kept = mask[i / 2] >> (i % 2 * 32);
    segment.word[i] = (segment.word[i] & kept) | (padding.word[i] & ~kept);
  }
}

// A block takes a piece of `tile.rows` rows, each as `tile.across` segments. Groups of `tile.depth`
// lanes, which divides that, combine theirs first, so that a row leaves at most 256 subtrees. An
// ordered piece is at most a chunk.
template <class R, bool kInRuns>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    shifted_rows(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kSize = sizeof(Element), kLength = kSegmentBytes / kSize;
  const Geometry& g = p.geometry;

  const auto [group, piece] = p.item(blockIdx.x);
  const int64_t first_row = group * p.tile.rows, start = piece * p.pieces.length;
  const int rows = smaller(p.tile.rows, p.rows - first_row), bytes = p.piece_length(piece) * kSize;
  const int lanes = p.tile.depth, shift = log2_of(lanes), across = p.tile.across.value;
  const int count = ((bytes - 1) / kSegmentBytes >> shift) + 1;
  const int slots = (rows - 1) * across + (count << shift);
  const auto row_address = p.rows_from<Element>(first_row);
  Acc* subtrees = shared_memory<Acc>();
  const Reader reader = p.reader();
  if (!begin_launch(p)) return;

#pragma unroll 1
  for (int done = 0; done < slots; done += kSegmentsInFlight * blockDim.x) {
    const int first = done + threadIdx.x;
    Wanted wanted[kSegmentsInFlight];
    int left[kSegmentsInFlight];
    int64_t places[kSegmentsInFlight];
#pragma unroll
    for (int i = 0; i < kSegmentsInFlight; ++i) {
      const int slot = first + i * blockDim.x;
      const auto [row, segment] = divide(slot, p.tile.across);
      const char* address = row_address(row);
      places[i] = start + uint32_t(segment * kLength);
      left[i] = slot < slots ? bytes - segment * kSegmentBytes : 0;
      wanted[i] = {address + start * kSize + uint32_t(segment * kSegmentBytes), left[i]};
      if constexpr (kInRuns) {
        const auto [run, at] = divide(places[i], p.period);
        const int in_run = smaller<int64_t>(g.run_length - at, kLength) * kSize;
        wanted[i] = {address + (run * g.run_stride + at) * kSize, min(left[i], in_run)};
        if constexpr (kPadsRuns<R>) {
          left[i] = wanted[i].to;
        } else if (in_run < min(left[i], kSegmentBytes)) {
          prefetch(address + (run + 1) * g.run_stride * kSize);
        }
      }
    }
    Segment segments[kSegmentsInFlight];
    reader.anywhere<Element>(segments, wanted);

    Acc accs[kSegmentsInFlight];
#pragma unroll
    for (int i = 0; i < kSegmentsInFlight; ++i) {
      if constexpr (kInRuns && !kPadsRuns<R>) {
        read_next_runs<Element>(segments[i], left[i], wanted[i], g, reader);
      }
      if (left[i] < kSegmentBytes) pad_tail<R>(segments[i], p.tail_mask);
      accs[i] = reduce_words<R>(segments[i], places[i]);
      if (left[i] <= 0) accs[i] = R::identity();
    }
    combine_lanes<R>(accs, lanes);
#pragma unroll
    for (int i = 0; i < kSegmentsInFlight; ++i) {
      const int slot = first + i * blockDim.x;
      if ((first & (lanes - 1)) == 0 && slot < slots) subtrees[slot >> shift] = accs[i];
    }
  }
  finish_rows<R>(p, first_row, rows, piece, count, 1,
                 [&](int row) { return subtrees + row * (across >> shift); });
}

}  // namespace redux::cuda
