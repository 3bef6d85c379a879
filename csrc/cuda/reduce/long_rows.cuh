// Reduces aligned rows of any length, whole or in splits. This is the general kernel for aligned
// rows.
//
// A group of lanes, usually a warp, reduces one tile at a time, with four vectors per lane. The
// groups of a split take its tiles in turn, and combine their totals through shared memory. For
// float32, each level is a subtree of the fixed order:
//
//   chunk   | tile 0 | tile 1 | ...        | tile 15 |     combined in shared memory
//   tile    | load 0 | load 1 | load 2 | load 3 |          combined in registers
//   load    | lane 0 | lane 1 | ... | lane 31 |            combined by shuffles
//   lane    | x0 x1 x2 x3 |                                one vector
//
// Keeping that order costs shuffles for every load. A reducer that is not ordered keeps a total in
// each lane, and shuffles only at the end.
//
// Terms:
// - A vector is 16 bytes. A row is aligned if it starts and ends at multiples of 16 bytes.
// - A split is the part of a row that one block reduces. A short row is a single split.
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
// - The fixed order (docs/order.md) combines each chunk of 8192 elements as a binary tree, and then
//   the chunks from left to right. A subtree is one node of that tree with the elements below it.
#pragma once

#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

constexpr int kVectorsPerLane = 4;

// Returns the argmax or argmin of a lane's vectors, whose first elements have the indices
// `first_index`, `first_index + step`, ... Tracking an index is expensive, so it first finds the
// earliest vector that holds the best value, and searches only that.
template <class R, int kVectors>
REDUX_DEVICE typename R::Acc search_best_vector(const Vector (&vectors)[kVectors],
                                                int64_t first_index, int step) {
  using Element = typename R::Element;
  using Values = Reducer<Element, Lift::kSame, typename R::Values, Element>;
  auto best = reduce_words<Values>(vectors[0], /*first_index=*/0);
  Vector best_vector = vectors[0];
  int best_position = 0;
#pragma unroll
  for (int i = 1; i < kVectors; ++i) {
    const auto value = reduce_words<Values>(vectors[i], /*first_index=*/0);
    const bool better = R::beats(value, best);
    best = better ? value : best;
    best_position = better ? i : best_position;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      best_vector.word[j] = better ? vectors[i].word[j] : best_vector.word[j];
  }
  return reduce_words<R>(best_vector, first_index + best_position * step);
}

// Reduces one tile of a split, which has `length` elements at `address` and begins at index `start`
// of its row. This lane's first vector is `offset` elements into the split. Returns the whole
// tile's total if R is ordered, and otherwise only this lane's.
template <class R, int kVectors>
REDUX_DEVICE typename R::Acc reduce_tile(const Reader& reader, const char* address, int64_t start,
                                         int length, int offset, int lanes) {
  using Element = typename R::Element;
  const int step = lanes * kPerVector<Element>;
  Vector vectors[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const uint32_t element = offset + i * step;
    vectors[i] = repeated(R::padding());  // These elements change no result.
    if (int(element) < length)
      vectors[i] = reader.aligned(address + element * uint32_t(sizeof(Element)));
  }
  if constexpr (R::kIndexed && sizeof(Element) < 8) {
    return search_best_vector<R>(vectors, start + offset, step);
  } else {
    typename R::Acc accs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      accs[i] = reduce_words<R>(vectors[i], /*first_index=*/start + offset + i * step);
    if constexpr (R::kOrdered) warp_reduce<R>(accs, lanes);
    return combine_tree<R>(accs);
  }
}

// blockDim.x lanes, a power of two, make a group. blockDim.y groups share a split, and a block
// takes blockDim.z splits. A split must be under 2^27 bytes. A group may be smaller than a warp
// only if it takes a whole row by itself, and the row has at most one chunk and at most blockDim.x
// tiles.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocksFor64Registers)
    long_rows(const __grid_constant__ ReduceArgs args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;

  // Spare groups repeat the last split, so that every lane reaches each shuffle and barrier.
  const int64_t own_task = int64_t(blockIdx.x) * blockDim.z + threadIdx.z;
  const int64_t task_index = smaller(own_task, args.rows * args.splits.count - 1);
  const auto [row, split] = args.task(task_index);
  const int64_t start = split * args.splits.length;
  const char* address = args.row_address<Element>(row) + start * sizeof(Element);
  const int length = args.split_length(split);
  const int tile_shift = log2_of(lanes * kPerVector<Element> * kVectorsPerLane);
  const int tiles = ((length - 1) >> tile_shift) + 1;
  // Shared memory holds a total for each tile if their order matters, or else for each group.
  const int totals_per_split =
      R::kOrdered ? int((args.splits.length - 1) >> tile_shift) + 1 : groups;
  Acc* shared = shared_memory<Acc>() + threadIdx.z * totals_per_split;
  const Reader reader = args.reader();  // Loads the input with a policy for the L2 cache.
  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;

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

  if (totals_per_split > 1) {
    groups > 1 ? __syncthreads() : __syncwarp();
    if (group > 0) return;
    const int filled = R::kOrdered ? tiles : groups;
    const int per_tree = R::kOrdered ? min(int(kChunk >> tile_shift), filled) : filled;
    total = reduce_subtrees<R>(shared, filled, per_tree, lane);
  }
  if (lane == 0 && task_index == own_task) args.store_split<R>(row, split, total);
}

}  // namespace redux::cuda
