// Longer aligned rows, or pieces of them. A group of lanes reduces a tile of four packs to a lane;
// the groups of a piece take its tiles in turn, and meet in shared memory.
#pragma once

#include "cuda/reduce_params.cuh"

namespace redux::cuda {

constexpr int kPacksPerLane = 4;

// An index is dear, so only the first pack that holds the best value is searched for it.
template <class R, int kPacks>
REDUX_DEVICE typename R::Acc search_best_pack(const Pack (&packs)[kPacks], int64_t first,
                                              int step) {
  using Element = typename R::Element;
  using Values = Reducer<Element, Lift::kSame, typename R::Values, Element>;
  auto best = reduce_words<Values>(packs[0], 0);
  Pack holder = packs[0];
  int place = 0;
#pragma unroll
  for (int i = 1; i < kPacks; ++i) {
    const auto value = reduce_words<Values>(packs[i], 0);
    const bool better = R::beats(value, best);
    best = better ? value : best;
    place = better ? i : place;
#pragma unroll
    for (int j = 0; j < 4; ++j) holder.word[j] = better ? packs[i].word[j] : holder.word[j];
  }
  return reduce_words<R>(holder, first + place * step);
}

// Of a piece that has `length` elements at `address`, and begins at `start` in its row. This lane's
// first pack is at `offset` in it. If ordered, the result is the whole tile's; else this lane's.
template <class R, int kPacks>
REDUX_DEVICE typename R::Acc reduce_tile(const Reader& reader, const char* address, int64_t start,
                                         int length, int offset, int lanes) {
  using Element = typename R::Element;
  const int step = lanes * kPerPack<Element>;
  Pack packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const uint32_t at = offset + i * step;
    packs[i] = repeated(R::padding());
    if (int(at) < length) packs[i] = reader.aligned(address + at * uint32_t(sizeof(Element)));
  }
  if constexpr (kIsIndexed<typename R::Acc> && sizeof(Element) < 8) {
    return search_best_pack<R>(packs, start + offset, step);
  } else {
    typename R::Acc accs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) accs[i] = reduce_words<R>(packs[i], start + offset + i * step);
    if constexpr (R::kOrdered) combine_lanes<R>(accs, lanes);
    return combine_tree<R>(accs);
  }
}

// Block: (lanes of a group, groups of a piece, pieces). Groups smaller than a warp need whole
// rows of at most one chunk and `lanes` tiles, and one group to each. A piece is under 2^27 bytes.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    long_rows(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;

  // Spare groups repeat the last piece, so that every lane reaches each shuffle and barrier.
  const int64_t wanted = int64_t(blockIdx.x) * blockDim.z + threadIdx.z;
  const int64_t index = smaller(wanted, p.rows * p.pieces.count - 1);
  const auto [row, piece] = p.item(index);
  const int64_t start = piece * p.pieces.length;
  const char* address = p.row_address<Element>(row) + start * sizeof(Element);
  const int length = p.piece_length(piece);
  const int tile_shift = log2_of(lanes * kPerPack<Element> * kPacksPerLane);
  const int tiles = ((length - 1) >> tile_shift) + 1;
  const int slots = R::kOrdered ? int((p.pieces.length - 1) >> tile_shift) + 1 : groups;
  Acc* shared = shared_memory<Acc>() + threadIdx.z * slots;
  const Reader reader = p.reader();
  if (!begin_launch(p)) return;

  Acc total = R::identity();
#pragma unroll 1
  for (int tile = group; tile < tiles; tile += groups) {
    const int offset = (tile << tile_shift) + lane * kPerPack<Element>;
    const Acc subtree =
        reduce_tile<R, kPacksPerLane>(reader, address, start, length, offset, lanes);
    if constexpr (R::kOrdered) {
      total = subtree;
      if (lane == 0) shared[tile] = total;
    } else {
      total = R::combine(total, subtree);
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
  if (lane == 0 && index == wanted) p.store_piece<R>(row, piece, total);
}

}  // namespace redux::cuda
