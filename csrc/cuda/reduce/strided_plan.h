// From a view to the launches of the strided kernel, and of its folds.
#pragma once

#include <optional>

#include "cuda/reduce/strided_tiler.h"

namespace redux::cuda {

struct StridedPlan {
  ReduceParams common;  // Only what the stores and the folds read.
  StridedTile tile;
  FoldParams fold;
  std::optional<LaunchConfig> concurrent_fold, last_fold;
  int64_t scratch_bytes;
};

inline Divisor32 divisor_of(uint64_t value) {
  const uint32_t shift = log2_up(value);
  return {uint32_t(value), uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
}

inline Offsets offsets_of(const Dims& dims, int64_t Dim::* stride) {
  Offsets result{uint32_t(dims.elements()), uint32_t(dims[0].*stride)};
  for (int at = 0; at + 1 < dims.count; ++at) {
    const int64_t period = dims.elements(at + 1);
    auto& wrap = result.wraps[at];
    wrap = {divisor_of(period), uint32_t(dims[at + 1].*stride - dims[at].size * dims[at].*stride)};
    for (int64_t bit = 0; bit < kSubtreeLength; bit += period) wrap.multiples |= 1u << bit;
  }
  return result;
}

inline bool fits_the_kernel(const Collapsed& view) {
  int64_t span = 1;
  for (Dims dims : {view.kept, view.reduced}) {
    if (dims.count > kMaxWraps + 1) return false;
    for (const Dim& dim : dims) span += (dim.size - 1) * dim.stride;
  }
  // A row's last line reaches past its end.
  const int64_t elements = view.kept.elements() * view.reduced.elements();
  return span <= UINT32_MAX && elements < INT32_MAX - 2 * kChunk;
}

// As Python plans the folds of the other kernels.
inline void add_folds(StridedPlan& plan, const StridedParams& params, const ReducerTraits& traits) {
  const int64_t rows = plan.common.rows, splits = plan.common.splits.count;
  const int64_t bytes = traits.accumulator_bytes, in_chunk = kChunk / plan.tile.split_length;
  const int64_t per_chunk = traits.ordered ? smaller(in_chunk, next_power_of_two(splits)) : 1;
  plan.fold = {per_chunk};
  plan.scratch_bytes = rows * splits * bytes;

  const int64_t threads = std::clamp<int64_t>(
      next_power_of_two(ceil_div<int64_t>(splits, kFoldLoads)), per_chunk, kMaxThreads);
  const bool fills_the_gpu = rows * threads >= kMaxThreads * params.multiprocessors;
  const int64_t in_block = fills_the_gpu ? kMaxThreads : std::max(Tiler::kLanes, threads);
  const int64_t blocks = ceil_div(rows, in_block / threads), shared = in_block * kFoldLoads * bytes;
  plan.last_fold = {blocks, threads, in_block / threads, 1, shared, params.pdl, 1};

  const bool is_long =
      splits > kMaxThreads * kFoldLoads && splits >= params.concurrent_fold_chunks * in_chunk;
  if (params.pdl != Pdl::kOff && traits.ordered && is_long && rows <= params.concurrent_fold_rows) {
    // A poll takes as long however many partials it fetches.
    const int64_t pollers = smaller<int64_t>(per_chunk * kMaxThreads, kMaxConcurrentFoldThreads);
    plan.concurrent_fold = {rows,       pollers, 1, 1, pollers * kFoldLoads / per_chunk * bytes,
                            params.pdl, 1};
    plan.common.config.pdl = Pdl::kNoWait, ++plan.common.config.blocks;
    plan.scratch_bytes = round_up(plan.scratch_bytes, kProgressBytes) + rows * kProgressBytes;
  }
}

// Nothing if the view is too large, or has too many dims. It must not be empty.
inline std::optional<StridedPlan> plan_strided(const StridedParams& params,
                                               const ReducerTraits& traits) {
  const Collapsed view = collapse(params.view, !traits.ordered && !traits.indexed);
  if (!fits_the_kernel(view)) return {};
  const Tiling tiling = Tiler(view, traits, params.multiprocessors).tiling();
  const int64_t rows = view.kept.elements(), length = view.reduced.elements();
  const int64_t split_length = tiling.subtrees * kSubtreeLength;
  const int64_t periods = split_length / tiling.period_length;
  const int64_t bands_per_row = ceil_div(length, tiling.band_length), bands = rows * bands_per_row;
  const int64_t lines_per_band = ceil_div(tiling.band_length, split_length);
  const int64_t blocks_across = ceil_div(bands, tiling.lines);
  // A last block with few lines would take as long as the others.
  const int64_t lines = blocks_across < 4 ? ceil_div(bands, blocks_across) : tiling.lines;
  const int64_t slots = lines * tiling.subtrees, rounds = ceil_div<int64_t>(slots, kMaxThreads);

  StridedPlan plan{};
  StridedTile& t = plan.tile;
  t.in_row = offsets_of(view.reduced, &Dim::stride);
  t.of_row = offsets_of(view.kept, &Dim::stride);
  t.of_result = offsets_of(view.kept, &Dim::out_stride);
  t.split_length = split_length, t.subtrees = tiling.subtrees;
  t.bands = bands, t.band_length = tiling.band_length, t.bands_per_block = lines;
  t.bands_per_row = divisor_of(bands_per_row);
  t.width = divisor_of(tiling.width), t.periods_per_line = divisor_of(periods);
  t.period_length = tiling.period_length;

  ReduceParams& common = plan.common;
  common.kernel = tiling.kernel, common.recipe = params.recipe, common.rows = rows;
  common.geometry.length = length, common.geometry.out_inner_stride = 1;
  common.splits.count = ceil_div(length, split_length);
  const int64_t threads = round_up(ceil_div(slots, rounds), Tiler::kLanes);
  const int64_t shared_bytes = lines * (tiling.subtrees | 1) * traits.accumulator_bytes;
  common.config = {blocks_across * lines_per_band, threads, 1, 1, shared_bytes, params.pdl, 1};
  if (common.splits.count > 1) add_folds(plan, params, traits);

  // Blocks that run together should read near each other, and keep no concurrent fold waiting.
  if (tiling.kernel == ReduceKernel::kStridedAlong) {
    t.across = divisor_of(tiling.subtrees), t.bands_first = plan.concurrent_fold.has_value();
  } else if (tiling.kernel == ReduceKernel::kStridedAcross) {
    t.across = divisor_of(lines), t.bands_first = true;
  } else {
    t.across = divisor_of(lines * periods), t.bands_first = lines_per_band > 8 * blocks_across;
  }
  t.fastest = divisor_of(t.bands_first ? blocks_across : lines_per_band);
  return plan;
}

}  // namespace redux::cuda
