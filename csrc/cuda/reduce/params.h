// The parameters of the reduction kernels. `_operators/reduce/cuda/params.py` mirrors them. A
// kernel gets a ReduceParams, followed by its family's own struct if it has one.
//
// The kernels in this folder share these terms:
// - A row is the elements that are reduced to one result. It is identified by its indices in two
//   kept dims, outer and inner. "An outer" is all the rows with one outer index.
// - A run is a contiguous part of a row. Images reduced over dims (0, 2, 3) have one for each
//   sample.
// - A recipe (common/recipe.h) names the operation and its dtypes, and a reducer, `R`, is its code
//   (common/reducers.h). It is ordered if the order of combining changes its bits, as for a sum of
//   floats.
// - The fixed order (docs/order.md) is a binary tree within each chunk of 8192 elements, and then
//   the chunks from left to right. Any aligned range of a power of two within a chunk is a subtree,
//   which a thread, a warp or a block may reduce by itself.
// - A split is a part of a long row that one block takes. Its total is a partial, and a fold is the
//   launch that combines a row's partials.
// - A family is a kernel for one sort of layout. Each has a header of its name.
// - A slot is one work item of a block. Thread t takes slots t, t + blockDim.x, and so on.
// - A vector is 16 bytes, and a word is 4. To stage data is to copy it to shared memory.
#pragma once

#include "common/recipe.h"
#include "common/reduce_geometry.h"
#include "common/view.h"
#include "cuda/launch.h"

namespace redux::cuda {

// find_kernel.cuh maps each of these to its kernel.
enum class ReduceKernel : int64_t {
  kTinyRows,
  kShortRows,
  kFewRows,
  kLongRows,
  kClusterRows,
  kShiftedRows,
  kRowsInRuns,
  kColumns,
  kShortColumns,
  kColumnsShifted,
  kShortColumnsShifted,
  kColumnsScalar,
  kShortColumnsScalar,
  kNarrowColumns,
  kShortNarrowColumns,
  kStagedColumns,
  kStridedAlong,
  kStridedAcross,
  kStridedTransposed,
  kFold,
  kConcurrentFold,
  kFoldRest,
};

// How each row is cut into splits, and in which order the blocks take them.
struct Splits {
  int64_t length;             // Elements in a split.
  int64_t count;              // Splits in a row.
  int64_t padded_row_length;  // Elements in all of them, with any padding of the runs.
  // A flag. If set, consecutive blocks take the same split of consecutive groups of rows, and
  // `fast_count` is the number of groups. If not, they take consecutive splits of one group, and
  // `fast_count` is `count`.
  int64_t rows_first;
  Divisor fast_count;
};

// What the kernels of all families share. Python packs every field in 8 bytes, so a kernel casts a
// flag or a small count to int, and then works on it in 32 bits.
struct ReduceParams {
  ReduceKernel kernel;
  LaunchConfig config;
  int64_t stores_plainly;  // Whether row r's total only needs rounding, and goes to out[r].
  Recipe recipe;
  Geometry geometry;
  int64_t rows;  // outer * inner.
  // Row r starts at `r * inner_stride + r / inner * outer_jump`, and likewise in `out`. So
  // `outer_jump` is `outer_stride - inner * inner_stride`, which is 0 if the two kept dims merge
  // into one.
  int64_t outer_jump, out_outer_jump;
  int64_t span_bytes;   // From the input's first byte to just past its last.
  int64_t evict_first;  // Whether the L2 cache should drop the input first, to keep the result.
  Splits splits;
  Divisor inner;  // Divides by `geometry.inner`.
};

// What the "reduce" launcher takes. It plans the fold from this (fold_plan.h).
struct LauncherParams {
  ReduceParams common;
  int64_t multiprocessors;
};

struct TinyRowsParams {
  int64_t rows_per_block;
};

// These repeat fields of ReduceParams, so that they lie in the same cache lines as the addresses.
struct FewRowsParams {
  int64_t length, stride_bytes;
  Recipe recipe;
};

// How a block's rows are cut into slices of 32 bytes.
struct Slices {
  int64_t rows_per_block;
  SmallDivisor per_row;
  // The slices that are first combined by shuffles, so that a split has at most 256 subtrees.
  int64_t per_subtree;
};

struct ShiftedRowsParams {
  Slices slices;
  Divisor padded_run_length;
  uint64_t tail_mask[4];  // The valid bytes of the last slice of a row, or of a padded run.
};

// How input is copied to shared memory (memory/staging.cuh): as one contiguous range, or as
// several.
struct Staging {
  int64_t bytes;  // The shared memory that it takes.
  int64_t pitch;  // Bytes between ranges in shared memory, or 0 if there is only one range.
  SmallDivisor threads_per_range;
};

// How many of a block's threads lie across the columns, and how many down them. The block may have
// spare threads.
struct ColumnThreads {
  SmallDivisor across;
  int64_t down;
  int64_t rows_per_thread;
};

struct ColumnsParams {
  ColumnThreads threads;
  Divisor vectors_per_outer;
  int64_t prefetch_neighbours;  // Whether another load will soon want the bytes beside each vector.
};

struct NarrowColumnsParams {
  int64_t outers_per_block;
  SmallDivisor columns;  // Equal to `inner`.
  SmallDivisor subtrees_per_column;
  int64_t subtree_length;
};

// A strip is the columns that one block takes, and a tile is the part of them that it stages at
// once.
struct StagedColumnsParams {
  SmallDivisor outers_per_block;
  SmallDivisor words_per_strip;
  Divisor strips_per_outer;
  int64_t subtrees_per_tile;
  int64_t subtree_length;
  int64_t stages_results;  // Whether each thread finishes its own columns, and `out` is dense.
  Staging staging;
};

// A thread of a fold loads kFoldLoads partials in each round. kProgressBytes is the size of a
// Progress (fold.cuh).
constexpr int kFoldLoads = 8, kProgressBytes = 16, kMaxConcurrentFoldThreads = 1024;

struct FoldParams {
  int64_t splits_per_chunk;  // 1 if the reducer is not ordered.
};

// What the strided kernel's launcher takes. It plans the rest on each call (strided_plan.h).
struct StridedParams {
  View view;
  Recipe recipe;
  int64_t multiprocessors;
  Pdl pdl;
};

}  // namespace redux::cuda
