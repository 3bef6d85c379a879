// Reduces any strided view of up to four kept and four reduced dims, without copying it.
//
// A block takes several lines, and cuts them into subtrees of 32 elements. Each subtree is a work
// item, or slot, and thread t takes slots t, t + blockDim.x, and so on. The threads leave their
// totals in shared memory, where the block finishes each line. The three variants, called walks,
// differ only in which lane loads which element, so that a warp's loads fall in few cache lines
// however the view lies in memory.
//
// It is the most general reduction kernel, and is planned in C++, so it also runs shapes that
// Python has not seen. In return each load takes one element, and a short row costs as much as one
// of 32.
//
// Terms:
// - A row is all the elements that are reduced to one result.
// - A subtree is an aligned range of a row, a power of two long, that is combined as a binary tree
//   (docs/order.md).
// - `R` is the reducer (common/reducers.h), which defines the operation.
// - A line is one split of one row, where a split is the part of a long row that one block reduces.
//   It is unrelated to a cache line.
// - A band is a range of a row, and owns the lines that start in it. It is the whole row unless the
//   view is transposed.
// - In a transposed view, elements that are `width` apart in a row are neighbours in memory. A line
//   is then cut into periods, whose length is a power of two. strided_tile.h has examples.
#pragma once

#include "cuda/reduce/strided_path.cuh"
#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

enum class Walk {
  kAlong,       // Memory runs along a row: eight lanes load eight subtrees together.
  kAcross,      // Memory runs across the rows: neighbouring lanes take neighbouring rows.
  kTransposed,  // Memory runs along a reduced dim that is not the last, and so do the lanes.
};

// In Walk::kAlong, a lane loads kLeaf neighbouring elements, called a leaf, from each of several
// subtrees. With longer leaves, the L1 cache would be the bottleneck.
constexpr int kLeaf = 4, kLeaves = kSubtreeLength / kLeaf;

// Combines values as a binary tree, although they were loaded in rotated order: value i belongs at
// position `(i + rotation) % kCount`. Combining is commutative, so each level only has to pick the
// correct neighbour. With a rotation of 1, (a, b, c, d) arrive as (b, c, d, a), and give (b + a) +
// (d + c).
template <class R, int kCount>
REDUX_DEVICE typename R::Acc rotated_tree(const typename R::Acc (&values)[kCount], int rotation) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    typename R::Acc pairs[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const auto neighbour = rotation % 2 ? values[(i + kCount - 1) % kCount] : values[i + 1];
      pairs[i / 2] = R::combine(values[i], neighbour);
    }
    return rotated_tree<R>(pairs, rotation >> 1);
  }
}

// In each group of eight lanes, lane l holds leaf l of eight subtrees. Returns the total of subtree
// l to lane l. At each level a lane keeps half of its values, and sends the other half to its
// partner.
template <class R>
REDUX_DEVICE typename R::Acc trade_leaves(typename R::Acc (&leaves)[kLeaves], int lane) {
#pragma unroll
  for (int offset = 1; offset < kLeaves; offset *= 2) {
#pragma unroll
    for (int i = 0; i < kLeaves / offset / 2; ++i) {
      const auto even = leaves[2 * i], odd = leaves[2 * i + 1];
      const auto kept = lane & offset ? odd : even, sent = lane & offset ? even : odd;
      leaves[i] = R::combine(kept, shuffle_xor(sent, offset));
    }
  }
  return leaves[0];
}

// Loads this lane's 32 elements. For kAlong they are one leaf from each of eight lanes' subtrees.
// For the other walks they are its own subtree, which kTransposed reads from element `rotation` on.
template <Walk kWalk, int kWraps, class Element>
REDUX_DEVICE void load_subtree(Loaded<Element> (&loaded)[kSubtreeLength], const Element* input,
                               const Indexer& indexer, const Path& own_path, int rotation) {
  if constexpr (kWalk == Walk::kAlong) {
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      const Path lane_path = own_path.of_lane<kWraps>(leaf, kLeaves);
      const Path path = lane_path.from<kWraps>(threadIdx.x % kLeaves * kLeaf, indexer);
      path.load<kWraps, kLeaf>(loaded + leaf * kLeaf, input, indexer);
    }
  } else if constexpr (kWalk == Walk::kAcross) {
    own_path.load<kWraps, kSubtreeLength>(loaded, input, indexer);
  } else {
    // After the subtree's last element, it jumps back to the first.
    const uint32_t last = 1u << (kSubtreeLength - 1 - rotation);
    const uint32_t back = own_path.offset - own_path.offset_of<kWraps>(kSubtreeLength, indexer);
    const Path path = own_path.from<kWraps>(rotation, indexer);
    path.load<kWraps, kSubtreeLength, /*kExtraJump=*/true>(loaded, input, indexer, last, back);
  }
}

// Returns the total of the subtree that starts at index `first` of a row. Every lane of the warp
// must call it.
template <class R, Walk kWalk>
REDUX_DEVICE typename R::Acc reduce_subtree(const char* input, const StridedTile& tile,
                                            uint32_t row_offset, uint32_t first, int rotation) {
  using Element = typename R::Element;
  const Path path =
      Path::starting_at(row_offset, first, tile.within_row.count - first, tile.within_row);
  Loaded<Element> loaded[kSubtreeLength];
  const auto* elements = reinterpret_cast<const Element*>(input);
  // In most warps, only the fastest dim wraps around and no row ends. Those need half the
  // instructions.
  if (__any_sync(~0u, path.wraps[1] | path.wraps[2] | ~path.present)) {
#pragma unroll
    for (auto& element : loaded) element = as_loaded(R::padding());
    load_subtree<kWalk, kMaxWraps>(loaded, elements, tile.within_row, path, rotation);
  } else {
    load_subtree<kWalk, /*kWraps=*/1>(loaded, elements, tile.within_row, path, rotation);
  }

  if constexpr (kWalk == Walk::kTransposed) {
    typename R::Acc values[kSubtreeLength];
#pragma unroll
    for (int i = 0; i < kSubtreeLength; ++i)
      values[i] = R::lift(value_of<Element>(loaded[i]), /*index=*/0);
    return rotated_tree<R>(values, rotation);
  } else {
    const int lane = threadIdx.x % kLeaves;
    typename R::Acc leaves[kLeaves];
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      Register<Element> values[kLeaf];
#pragma unroll
      for (int i = 0; i < kLeaf; ++i) values[i] = value_of<Element>(loaded[leaf * kLeaf + i]);
      uint32_t first_index = first + leaf * kLeaf;
      if constexpr (R::kIndexed && kWalk == Walk::kAlong) {
        first_index = __shfl_sync(~0u, first, leaf, kLeaves) + lane * kLeaf;
      }
      leaves[leaf] = R::reduce(values, first_index);
    }
    return kWalk == Walk::kAlong ? trade_leaves<R>(leaves, lane) : combine_tree<R>(leaves);
  }
}

struct Line {
  uint32_t row, split;
  bool exists;
};

// Returns the nth of the lines that start in a band. A band that is only part of a row may have too
// few, and then `exists` is false. With bands of 5000 elements and splits of 2048, splits 0 to 2
// start in band 0, but only splits 3 and 4 in band 1.
template <Walk kWalk>
REDUX_DEVICE Line line_of(const StridedTile& tile, uint32_t band, uint32_t nth) {
  if constexpr (kWalk == Walk::kTransposed) {
    if (tile.bands_per_row.value > 1) {
      const auto [row, band_in_row] = divide(band, tile.bands_per_row);
      const uint32_t start = band_in_row * tile.band_length, shift = log2_of(tile.split_length);
      const uint32_t split = ((start + tile.split_length - 1) >> shift) + nth;
      return {row, split, split << shift < start + tile.band_length};
    }
  }
  return {/*row=*/band, /*split=*/nth, /*exists=*/true};
}

// The minimum blocks per multiprocessor, for __launch_bounds__. Values of 8 bytes or more need
// twice the registers.
template <class R>
constexpr int kStridedMinBlocks =
    sizeof(typename R::Element) < 8 && sizeof(typename R::Acc) < 8 ? kMinBlocksFor64Registers
                                                                   : kMinBlocksFor64Registers / 2;

template <class R, Walk kWalk>
__global__ void __launch_bounds__(kMaxThreads, kStridedMinBlocks<R>)
    strided(const __grid_constant__ FamilyArgs<StridedTile> args) {
  using Acc = typename R::Acc;
  const StridedTile& tile = args.family;
  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;
  const auto [slow, fast] = divide(blockIdx.x, tile.fast_count);
  const uint32_t first_band = (tile.bands_first ? fast : slow) * tile.bands_per_block;
  const uint32_t nth = tile.bands_first ? slow : fast;
  const uint32_t lines = min(tile.bands_per_block, tile.bands - first_band);
  const uint32_t slots = tile.bands_per_block * tile.subtrees, pitch = tile.subtrees | 1;
  const uint32_t lane = threadIdx.x % kWarp;
  Acc* const subtrees = shared_memory<Acc>();

#pragma unroll 1
  for (uint32_t done = 0; done < slots; done += blockDim.x) {
    // In Walk::kAlong, lanes 0, 8, 16 and 24 take slots 0 to 3, lanes 1, 9, 17 and 25 take slots 4
    // to 7, and so on. The four subtrees that one instruction loads from are then neighbours.
    const uint32_t slot_in_warp =
        kWalk == Walk::kAlong ? lane % kLeaves * kLeaf + lane / kLeaves : lane;
    const uint32_t slot = done + threadIdx.x - lane + slot_in_warp;
    const auto [down, across] = divide(min(slot, slots - 1), tile.across);
    uint32_t line_index = kWalk == Walk::kAlong ? down : across;
    uint32_t subtree = kWalk == Walk::kAlong ? across : down, period = 0, rotation = 0;
    if constexpr (kWalk == Walk::kTransposed) {
      const auto in_line = divide(across, tile.periods_per_line);
      line_index = in_line.quotient, period = in_line.remainder * tile.period_length;
    }
    const Line line = line_of<kWalk>(tile, first_band + min(line_index, lines - 1), nth);
    const uint32_t start = line.split * tile.split_length;
    if constexpr (kWalk == Walk::kTransposed) {
      // Neighbouring lanes take neighbouring periods, which start at different positions modulo the
      // width. Each lane moves back by that position, cyclically within its period, so that the
      // lanes read elements that are `width` apart, and so adjacent in memory. With a width of 100
      // and periods of 128, the lanes with `down` = 2 start at elements 64, 164 and 264, and not at
      // 64, 192 and 320. Element 164 is in subtree 5, at rotation 4.
      rotation = -divide(start + period, tile.width).remainder;
      const uint32_t position = (subtree * kSubtreeLength + rotation) & (tile.period_length - 1);
      subtree = (period + position) / kSubtreeLength, rotation %= kSubtreeLength;
    }
    const bool is_active = line_index < lines && line.exists && slot < slots;
    const uint32_t first = is_active ? min(start + subtree * kSubtreeLength, tile.within_row.count)
                                     : tile.within_row.count;
    Acc total = R::identity();
    if (__any_sync(~0u, first < tile.within_row.count)) {
      total = reduce_subtree<R, kWalk>(args.input, tile, offset_of(line.row, tile.row_starts),
                                       first, rotation);
    }
    if (is_active) subtrees[line_index * pitch + subtree] = total;
  }

  __syncthreads();
  combine_subtrees<R>(
      lines, tile.subtrees, /*step=*/1,
      [&](int line_index) { return subtrees + line_index * pitch; },
      [&](int line_index, Acc total) {
        const Line line = line_of<kWalk>(tile, first_band + line_index, nth);
        if (line.exists) args.store_split<R>(offset_of(line.row, tile.results), line.split, total);
      });
}

}  // namespace redux::cuda
