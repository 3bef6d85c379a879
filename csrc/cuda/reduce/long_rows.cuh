// Longer aligned rows, or splits of them. A group of lanes reduces a tile of four vectors to a
// lane; the groups of a split take its tiles in turn, and meet in shared memory.
#pragma once

#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

constexpr int kVectorsPerLane = 4;

// Tracking an index is expensive, so only the first vector that holds the best value is searched
// for it.
template <class R, int kVectors>
REDUX_DEVICE typename R::Acc search_best_vector(const Vector (&vectors)[kVectors], int64_t first,
                                                int step) {
  using Element = typename R::Element;
  using Values = Reducer<Element, Lift::kSame, typename R::Values, Element>;
  auto best = reduce_words<Values>(vectors[0], 0);
  Vector holder = vectors[0];
  int place = 0;
#pragma unroll
  for (int i = 1; i < kVectors; ++i) {
    const auto value = reduce_words<Values>(vectors[i], 0);
    const bool better = R::beats(value, best);
    best = better ? value : best;
    place = better ? i : place;
#pragma unroll
    for (int j = 0; j < 4; ++j) holder.word[j] = better ? vectors[i].word[j] : holder.word[j];
  }
  return reduce_words<R>(holder, first + place * step);
}

// Reduces one tile of a split, which has `length` elements at `address` and begins at `start` in
// its row. This lane's first vector is at `offset` in the split. If R is ordered, returns the whole
// tile's total; else this lane's.
template <class R, int kVectors>
REDUX_DEVICE typename R::Acc reduce_tile(const Reader& reader, const char* address, int64_t start,
                                         int length, int offset, int lanes) {
  using Element = typename R::Element;
  const int step = lanes * kPerVector<Element>;
  Vector vectors[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const uint32_t at = offset + i * step;
    vectors[i] = repeated(R::padding());
    if (int(at) < length) vectors[i] = reader.aligned(address + at * uint32_t(sizeof(Element)));
  }
  if constexpr (R::kIndexed && sizeof(Element) < 8) {
    return search_best_vector<R>(vectors, start + offset, step);
  } else {
    typename R::Acc accs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      accs[i] = reduce_words<R>(vectors[i], start + offset + i * step);
    if constexpr (R::kOrdered) warp_reduce<R>(accs, lanes);
    return combine_tree<R>(accs);
  }
}

// Block: (lanes of a group, groups of a split, splits). Groups smaller than a warp need whole
// rows of at most one chunk and `lanes` tiles, and one group to each. A split is under 2^27 bytes.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    long_rows(const __grid_constant__ ReduceArgs p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;

  // Spare groups repeat the last split, so that every lane reaches each shuffle and barrier.
  const int64_t wanted = int64_t(blockIdx.x) * blockDim.z + threadIdx.z;
  const int64_t index = smaller(wanted, p.rows * p.splits.count - 1);
  const auto [row, split] = p.task(index);
  const int64_t start = split * p.splits.length;
  const char* address = p.row_address<Element>(row) + start * sizeof(Element);
  const int length = p.split_length(split);
  const int tile_shift = log2_of(lanes * kPerVector<Element> * kVectorsPerLane);
  const int tiles = ((length - 1) >> tile_shift) + 1;
  const int slots = R::kOrdered ? int((p.splits.length - 1) >> tile_shift) + 1 : groups;
  Acc* shared = shared_memory<Acc>() + threadIdx.z * slots;
  const Reader reader = p.reader();
  if (!begin_launch(p)) return;

  Acc total = R::identity();
#pragma unroll 1
  for (int tile = group; tile < tiles; tile += groups) {
    const int offset = (tile << tile_shift) + lane * kPerVector<Element>;
    const Acc subtree =
        reduce_tile<R, kVectorsPerLane>(reader, address, start, length, offset, lanes);
    if constexpr (R::kOrdered) {
      total = subtree;
      if (lane == 0) shared[tile] = total;
    } else {
      total = R::combine(total, subtree);
    }
  }
  if constexpr (!R::kOrdered) {
    total = warp_reduce<R>(total, lanes);
    if (lane == 0) shared[group] = total;
  }

  if (slots > 1) {
    groups > 1 ? __syncthreads() : __syncwarp();
    if (group > 0) return;
    const int filled = R::kOrdered ? tiles : groups;
    const int per_tree = R::kOrdered ? min(int(kChunk >> tile_shift), filled) : filled;
    total = reduce_subtrees<R>(shared, filled, per_tree, lane);
  }
  if (lane == 0 && index == wanted) p.store_split<R>(row, split, total);
}

}  // namespace redux::cuda
