// Any view, an element to a load. Each thread ends up with the total of one subtree, and the block
// finishes those in shared memory. The walks differ only in which lane loads what, so that a warp's
// loads fall in few cache lines.
#pragma once

#include "cuda/reduce/strided_path.cuh"
#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

enum class Walk {
  kAlong,       // Memory runs along a row: eight lanes share eight subtrees, and then trade.
  kAcross,      // It runs across the rows: a lane to a row.
  kTransposed,  // It runs along a reduced dim that is not the last: a lane to each of its indices.
};

// Along a row, a lane loads so many neighbours. With more, the L1 cache would set the pace.
constexpr int kLeaf = 4, kLeaves = kSubtreeLength / kLeaf;

// The tree over values that have been rotated: value i belongs at (i + rotation) % kCount.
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

// Lane l of each eight holds leaf l of eight subtrees. It gets the total of subtree l.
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

template <Walk kWalk, int kWraps, class Element>
REDUX_DEVICE void load_subtree(Loaded<Element> (&loaded)[kSubtreeLength], const Element* input,
                               const Offsets& by, const Path& own, int rotation) {
  if constexpr (kWalk == Walk::kAlong) {
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      const Path shared = own.of_lane<kWraps>(leaf, kLeaves);
      const Path path = shared.from<kWraps>(threadIdx.x % kLeaves * kLeaf, by);
      path.load<kWraps, kLeaf>(loaded + leaf * kLeaf, input, by);
    }
  } else if constexpr (kWalk == Walk::kAcross) {
    own.load<kWraps, kSubtreeLength>(loaded, input, by);
  } else {
    // After the subtree's last element, it jumps back to the first.
    const uint32_t last = 1u << (kSubtreeLength - 1 - rotation);
    const uint32_t back = own.offset - own.offset_of<kWraps>(kSubtreeLength, by);
    const Path path = own.from<kWraps>(rotation, by);
    path.load<kWraps, kSubtreeLength, true>(loaded, input, by, last, back);
  }
}

// The subtree at place `first` of a row. It is read from its element `rotation` on. Every lane must
// call it.
template <class R, Walk kWalk>
REDUX_DEVICE typename R::Acc reduce_subtree(const char* input, const StridedTile& t,
                                            uint32_t row_offset, uint32_t first, int rotation) {
  using Element = typename R::Element;
  const Path path = Path::at(row_offset, first, t.in_row.count - first, t.in_row);
  Loaded<Element> loaded[kSubtreeLength];
  const auto* elements = reinterpret_cast<const Element*>(input);
  // Most warps can do with half the instructions.
  if (__any_sync(~0u, path.wraps[1] | path.wraps[2] | ~path.present)) {
#pragma unroll
    for (auto& each : loaded) each = as_loaded(R::padding());
    load_subtree<kWalk, kMaxWraps>(loaded, elements, t.in_row, path, rotation);
  } else {
    load_subtree<kWalk, 1>(loaded, elements, t.in_row, path, rotation);
  }

  if constexpr (kWalk == Walk::kTransposed) {
    typename R::Acc values[kSubtreeLength];
#pragma unroll
    for (int i = 0; i < kSubtreeLength; ++i) values[i] = R::lift(value_of<Element>(loaded[i]), 0);
    return rotated_tree<R>(values, rotation);
  } else {
    const int lane = threadIdx.x % kLeaves;
    typename R::Acc leaves[kLeaves];
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      Register<Element> values[kLeaf];
#pragma unroll
      for (int i = 0; i < kLeaf; ++i) values[i] = value_of<Element>(loaded[leaf * kLeaf + i]);
      uint32_t place = first + leaf * kLeaf;
      if constexpr (R::kIndexed && kWalk == Walk::kAlong) {
        place = __shfl_sync(~0u, first, leaf, kLeaves) + lane * kLeaf;
      }
      leaves[leaf] = R::reduce(values, place);
    }
    return kWalk == Walk::kAlong ? trade_leaves<R>(leaves, lane) : combine_tree<R>(leaves);
  }
}

struct Line {
  uint32_t row, split;
  bool exists;
};

// The nth of the splits that start in a band.
template <Walk kWalk>
REDUX_DEVICE Line line_of(const StridedTile& t, uint32_t band, uint32_t nth) {
  if constexpr (kWalk == Walk::kTransposed) {
    if (t.bands_per_row.value > 1) {
      const auto [row, in_row] = divide(band, t.bands_per_row);
      const uint32_t start = in_row * t.band_length, shift = log2_of(t.split_length);
      const uint32_t split = ((start + t.split_length - 1) >> shift) + nth;
      return {row, split, split << shift < start + t.band_length};
    }
  }
  return {band, nth, true};
}

// Wide values in flight take twice the registers.
template <class R>
constexpr int kStridedBlocks =
    sizeof(typename R::Element) < 8 && sizeof(typename R::Acc) < 8 ? kBlocksOf64Registers
                                                                   : kBlocksOf64Registers / 2;

template <class R, Walk kWalk>
__global__ void __launch_bounds__(kMaxThreads, kStridedBlocks<R>)
    strided(const __grid_constant__ FamilyArgs<StridedTile> p) {
  using Acc = typename R::Acc;
  const StridedTile& t = p.family;
  if (!begin_launch(p)) return;
  const auto [slow, fast] = divide(blockIdx.x, t.fastest);
  const uint32_t first_band = (t.bands_first ? fast : slow) * t.bands_per_block;
  const uint32_t nth = t.bands_first ? slow : fast;
  const uint32_t lines = min(t.bands_per_block, t.bands - first_band);
  const uint32_t slots = t.bands_per_block * t.subtrees, pitch = t.subtrees | 1;
  const uint32_t lane = threadIdx.x % kWarp;
  Acc* const subtrees = shared_memory<Acc>();

#pragma unroll 1
  for (uint32_t done = 0; done < slots; done += blockDim.x) {
    // Along a row, the four subtrees that one instruction loads from are neighbours.
    const uint32_t turn = kWalk == Walk::kAlong ? lane % kLeaves * kLeaf + lane / kLeaves : lane;
    const uint32_t slot = done + threadIdx.x - lane + turn;
    const auto [down, across] = divide(min(slot, slots - 1), t.across);
    uint32_t index = kWalk == Walk::kAlong ? down : across;
    uint32_t subtree = kWalk == Walk::kAlong ? across : down, period = 0, rotation = 0;
    if constexpr (kWalk == Walk::kTransposed) {
      const auto in_line = divide(across, t.periods_per_line);
      index = in_line.quotient, period = in_line.remainder * t.period_length;
    }
    const Line line = line_of<kWalk>(t, first_band + min(index, lines - 1), nth);
    const uint32_t start = line.split * t.split_length;
    if constexpr (kWalk == Walk::kTransposed) {
      // Periods start at different places of the width. Each is read from the place where that
      // wraps around, so that the lanes stay abreast.
      rotation = -divide(start + period, t.width).remainder;
      const uint32_t place = (subtree * kSubtreeLength + rotation) & (t.period_length - 1);
      subtree = (period + place) / kSubtreeLength, rotation %= kSubtreeLength;
    }
    const bool wanted = index < lines && line.exists && slot < slots;
    const uint32_t first =
        wanted ? min(start + subtree * kSubtreeLength, t.in_row.count) : t.in_row.count;
    Acc total = R::identity();
    if (__any_sync(~0u, first < t.in_row.count)) {
      total = reduce_subtree<R, kWalk>(p.input, t, offset_of(line.row, t.of_row), first, rotation);
    }
    if (wanted) subtrees[index * pitch + subtree] = total;
  }

  __syncthreads();
  combine_subtrees<R>(
      lines, t.subtrees, 1, [&](int index) { return subtrees + index * pitch; },
      [&](int index, Acc total) {
        const Line line = line_of<kWalk>(t, first_band + index, nth);
        if (line.exists) p.store_split<R>(offset_of(line.row, t.of_result), line.split, total);
      });
}

}  // namespace redux::cuda
