// Longer rows, or pieces of them. A group of lanes reduces a tile of four packs to a lane; the
// groups of a piece take its tiles in turn, and meet in shared memory.
#pragma once

#include "cuda/reduce_params.cuh"

namespace redux::cuda {

constexpr int kPacksPerLane = 4;

enum class Row { kAligned, kShifted, kInRuns };

// Loads packs of a row that lies in several runs, each at least a pack long.
template <class Element>
REDUX_DEVICE void load_from_runs(Pack (&packs)[kPacksPerLane], const ReduceParams& p,
                                 const char* row, int64_t first, int step,
                                 const int (&bytes)[kPacksPerLane], bool aligned) {
  constexpr int kSize = sizeof(Element);
  const char* addresses[kPacksPerLane];
  int in_run[kPacksPerLane];
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) {
    const Division place = divide(first + i * step, p.run_length);
    addresses[i] = row + (place.quotient * p.geometry.run_stride + place.remainder) * kSize;
    const int to_end = smaller<int64_t>(p.run_length.value - place.remainder, kPerPack<Element>);
    in_run[i] = min(bytes[i], to_end * kSize);
  }
  if (aligned) return load_packs<Element, Access::kAligned>(packs, addresses, in_run, p.span());
  load_packs<Element, Access::kShifted>(packs, addresses, in_run, p.span());

  // The rest of a pack that straddles two runs is the tail of a pack just before the next run.
  const int64_t jump = (p.geometry.run_stride - p.run_length.value) * kSize;
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) {
    if (in_run[i] < min(bytes[i], kPackBytes)) {
      Pack rest[1];
      load_packs<Element, Access::kShifted>(rest, {addresses[i] + jump}, {kPackBytes}, p.span());
      packs[i] = splice(packs[i], rest[0], in_run[i]);
    }
  }
}

// Reduces this lane's packs of a tile. `first` is the lane's first element, `left` counts from it.
template <class R, Row kRow>
REDUX_DEVICE void reduce_lane(typename R::Acc (&accs)[kPacksPerLane], const ReduceParams& p,
                              const char* row, int64_t first, int left) {
  using Element = typename R::Element;
  constexpr int kSize = sizeof(Element);
  const int step = blockDim.x * kPerPack<Element>;
  const Pack padding = repeated(R::padding());
  const char* addresses[kPacksPerLane];
  int bytes[kPacksPerLane];
  Pack packs[kPacksPerLane];
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) {
    addresses[i] = row + first * kSize + i * step * kSize;
    bytes[i] = (left - i * step) * kSize;
    packs[i] = padding;
  }
  if constexpr (kRow != Row::kInRuns) {
    constexpr Access kAccess = kRow == Row::kAligned ? Access::kAligned : Access::kShiftedAlike;
    load_packs<Element, kAccess>(packs, addresses, bytes, p.span());
  } else {
    const bool aligned =
        (misalignment(row) | p.geometry.run_length * kSize | p.geometry.run_stride * kSize) %
            kPackBytes ==
        0;
    load_from_runs<Element>(packs, p, row, first, step, bytes, aligned);
  }
  if (kRow != Row::kAligned && bytes[kPacksPerLane - 1] < kPackBytes) {
#pragma unroll
    for (int i = 0; i < kPacksPerLane; ++i) packs[i] = splice(packs[i], padding, bytes[i]);
  }
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) accs[i] = reduce_words<R>(packs[i], first + i * step);
}

// Block: (lanes of a group, groups of a piece, pieces). Groups smaller than a warp need whole
// rows of at most one chunk and `lanes` tiles, and one group to each. A piece is under 2^27 bytes.
template <class R, Row kRow>
__global__ void __launch_bounds__(kMaxThreads, kRow == Row::kAligned ? kBlocksOf64Registers : 3)
    long_rows(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;

  // Spare groups repeat the last piece, so that every lane reaches each shuffle and barrier.
  const int64_t wanted = int64_t(blockIdx.x) * blockDim.z + threadIdx.z;
  const int64_t item = smaller(wanted, p.rows.value * p.pieces.covered.value - 1);
  int64_t row = item, piece = 0;
  if (p.pieces.count > 1) {
    // Neighbours in memory run together: rows where they interleave, else the pieces of a row.
    constexpr bool kRowsFirst = kRow == Row::kInRuns;
    const Division place = divide(item, kRowsFirst ? p.rows : p.pieces.covered);
    row = kRowsFirst ? place.remainder : place.quotient;
    piece = p.pieces.first + (kRowsFirst ? place.quotient : place.remainder);
  }
  const char* address = p.row_address<Element>(row);
  const int64_t start = piece * p.pieces.length;
  const int length = p.piece_length(piece);
  const int tile_shift = 31 - __clz(lanes * kPacksPerLane * kPerPack<Element>);
  const int tiles = ((length - 1) >> tile_shift) + 1;
  const int slots = R::kOrdered ? int((p.pieces.length - 1) >> tile_shift) + 1 : groups;
  Acc* shared = shared_memory<Acc>() + threadIdx.z * slots;
  begin_launch(p.shape);

  Acc total = R::identity();
#pragma unroll 1
  for (int tile = group; tile < tiles; tile += groups) {
    const int offset = (tile << tile_shift) + lane * kPerPack<Element>;
    Acc accs[kPacksPerLane];
    reduce_lane<R, kRow>(accs, p, address, start + offset, length - offset);
    if constexpr (R::kOrdered) {
      combine_lanes<R>(accs, lanes);
      total = combine_tree<R>(accs);
      if (lane == 0) shared[tile] = total;
    } else {
      total = R::combine(total, combine_tree<R>(accs));
    }
  }
  if constexpr (!R::kOrdered) {
    total = combine_lanes<R>(total, lanes);
    if (lane == 0) shared[group] = total;
  }

  if (slots > 1) {
    groups > 1 ? __syncthreads() : __syncwarp();
    if (group > 0) return;
    const int filled = R::kOrdered ? tiles : groups;
    const int per_tree = R::kOrdered ? min(int(kChunk >> tile_shift), filled) : filled;
    total = R::identity();
#pragma unroll 1
    for (int first = 0; first < filled; first += per_tree) {
      const bool present = lane < per_tree && first + lane < filled;
      const Acc subtree = present ? shared[first + lane] : R::identity();
      total = R::combine(total, combine_lanes<R>(subtree, per_tree));
    }
  }
  if (lane == 0 && item == wanted) p.store_piece<R>(row, piece, total);
}

}  // namespace redux::cuda
