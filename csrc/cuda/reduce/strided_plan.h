// Plans the launch of the strided kernel (strided.cuh) for a view. The other reduction kernels are
// planned in Python. This one is planned here, on each call, so that the C++ runtime can run a
// shape that Python has not seen.
//
// Terms:
// - A split is the part of a long row that one block reduces, and a partial is its total. A fold is
//   the launch that combines each row's partials.
// - A subtree is an aligned range of a row, a power of two long, that is combined as a binary tree
//   (docs/order.md).
// - A line is one split of one row, and a block takes several.
// - A band is a range of a row, and owns the lines that start in it. It is the whole row unless the
//   view is transposed.
// - In a transposed view, elements that are `width` apart in a row are neighbours in memory. A line
//   is then cut into periods, whose length is a power of two.
#pragma once

#include <optional>

#include "cuda/reduce/strided_tiler.h"

namespace redux::cuda {

struct StridedPlan {
  ReduceParams common;  // Only the fields that the stores and the folds read are set.
  StridedTile tile;
  FoldPlan fold;
};

// Prepares a division by `value`, which must be from 1 to 2^31.
inline Divisor32 divisor_of(uint64_t value) {
  const uint32_t shift = log2_up(value);
  return {uint32_t(value), uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
}

// Returns the Indexer over these dims. `stride` selects the input's strides or the result's.
inline Indexer indexer_of(const Dims& dims, int64_t Dim::* stride) {
  Indexer indexer{uint32_t(dims.elements()), uint32_t(dims[0].*stride)};
  for (int dim = 0; dim + 1 < dims.count; ++dim) {
    const int64_t period = dims.elements(dim + 1);
    const int64_t jump = dims[dim + 1].*stride - dims[dim].size * dims[dim].*stride;
    auto& wrap = indexer.wraps[dim];
    wrap = {divisor_of(period), uint32_t(jump)};
    for (int64_t bit = 0; bit < kSubtreeLength; bit += period) wrap.multiples |= 1u << bit;
  }
  return indexer;
}

// Returns whether the view has few enough dims, and whether its indices and offsets fit in 32 bits.
inline bool fits_the_kernel(const Collapsed& view) {
  int64_t span = 1;
  for (Dims dims : {view.kept, view.reduced}) {
    if (dims.count > kMaxWraps + 1) return false;
    for (const Dim& dim : dims) span += (dim.size - 1) * dim.stride;
  }
  // The margin allows for the indices in a row's last line, which may reach past the row's end.
  const int64_t elements = view.kept.elements() * view.reduced.elements();
  return span <= UINT32_MAX && elements < INT32_MAX - 2 * kChunk;
}

// Returns the plan, or nothing if the view does not fit the kernel. The view must not be empty.
inline std::optional<StridedPlan> plan_strided(const StridedParams& params,
                                               const ReducerTraits& traits) {
  const Collapsed view = collapse(params.view, /*any_order=*/!traits.ordered && !traits.indexed);
  if (!fits_the_kernel(view)) return {};
  const Tiling tiling = Tiler(view, traits, params.multiprocessors).tiling();
  const int64_t rows = view.kept.elements(), length = view.reduced.elements();
  const int64_t split_length = tiling.subtrees * kSubtreeLength;
  const int64_t splits = ceil_div(length, split_length);
  const int64_t periods = split_length / tiling.period_length;
  const int64_t bands_per_row = ceil_div(length, tiling.band_length), bands = rows * bands_per_row;
  const int64_t lines_per_band = ceil_div(tiling.band_length, split_length);
  const int64_t blocks_across = ceil_div(bands, tiling.lines);
  // If there are few blocks, they share the bands evenly, since a nearly empty last block would
  // take as long as a full one.
  const int64_t lines = blocks_across < 4 ? ceil_div(bands, blocks_across) : tiling.lines;
  const int64_t slots = lines * tiling.subtrees, rounds = ceil_div<int64_t>(slots, kMaxThreads);

  StridedPlan plan{};
  auto& [common, tile, fold] = plan;
  common.kernel = tiling.kernel, common.recipe = params.recipe, common.rows = rows;
  common.geometry.length = length, common.geometry.out_inner_stride = 1;
  common.splits.count = splits;
  const int64_t threads = round_up(ceil_div(slots, rounds), kWarp);
  const int64_t shared_bytes = lines * (tiling.subtrees | 1) * traits.accumulator_bytes;
  common.config = {blocks_across * lines_per_band,
                   threads,
                   /*block_y=*/1,
                   /*block_z=*/1,
                   shared_bytes,
                   params.pdl,
                   /*cluster_blocks=*/1};

  // The kernel pads a row's last split, so the fold is planned for whole splits.
  fold = plan_fold(rows, splits * split_length, split_length, traits, params.multiprocessors,
                   params.pdl);
  if (fold.is_concurrent) widen_polls(fold, traits);

  tile.within_row = indexer_of(view.reduced, &Dim::stride);
  tile.row_starts = indexer_of(view.kept, &Dim::stride);
  tile.results = indexer_of(view.kept, &Dim::out_stride);
  tile.split_length = split_length, tile.subtrees = tiling.subtrees;
  tile.bands = bands, tile.band_length = tiling.band_length, tile.bands_per_block = lines;
  tile.bands_per_row = divisor_of(bands_per_row);
  tile.width = divisor_of(tiling.width), tile.periods_per_line = divisor_of(periods);
  tile.period_length = tiling.period_length;

  // Order the blocks so that those that run together read nearby memory. A concurrent fold
  // (concurrent_fold.cuh) also needs the early splits of every row first.
  if (tiling.kernel == ReduceKernel::kStridedAlong) {
    tile.across = divisor_of(tiling.subtrees), tile.bands_first = fold.is_concurrent;
  } else if (tiling.kernel == ReduceKernel::kStridedAcross) {
    tile.across = divisor_of(lines), tile.bands_first = true;
  } else {
    tile.across = divisor_of(lines * periods),
    tile.bands_first = lines_per_band > 8 * blocks_across;
  }
  tile.fast_count = divisor_of(tile.bands_first ? blocks_across : lines_per_band);
  return plan;
}

}  // namespace redux::cuda
