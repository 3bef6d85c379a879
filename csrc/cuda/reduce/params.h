// What Python passes to a reduction kernel: a ReduceParams, then the family's own struct if it has
// one.
#pragma once

#include "common/recipe.h"
#include "common/reduce_geometry.h"
#include "common/view.h"
#include "cuda/launch.h"

namespace redux::cuda {

enum class ReduceKernel : int64_t {
  kTinyRows,
  kShortRows,
  kFewRows,
  kLongRows,
  kClusterRows,
  kShiftedRows,
  kRowsInRuns,
  kStagedRuns,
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

// A row may be cut into splits. Each is reduced to a partial, and a fold kernel combines those.
struct Splits {
  int64_t length;      // Elements in a split.
  int64_t count;       // Splits in a row.
  int64_t row_length;  // Elements in all of them, with the padding of any runs.
  int64_t rows_first;  // Whether neighbouring blocks take other rows, rather than other splits.
  Divisor fastest;     // How many of those they take before the other changes.
};

struct ReduceParams {
  ReduceKernel kernel;
  LaunchConfig config;
  int64_t stores_plainly;  // Row r's total only needs rounding, and goes to out[r].
  Recipe recipe;
  Geometry geometry;
  int64_t rows;                        // outer * inner.
  int64_t outer_jump, out_outer_jump;  // What an outer stride has beyond `inner` inner strides.
  int64_t span_bytes;                  // From the input's first byte to just past its last.
  int64_t evict_first;                 // The input cannot stay in the L2 cache, but the result can.
  Splits splits;
  Divisor inner;
};

struct TinyRowsParams {
  int64_t rows_per_block;
};

// Copies, which lie in the same cache lines as the addresses.
struct FewRowsParams {
  int64_t length, stride_bytes;
  Recipe recipe;
};

// A block's rows, each cut into slices of 32 bytes.
struct Slices {
  int64_t rows_per_block;
  SmallDivisor per_row;
  int64_t per_subtree;  // Neighbouring lanes combine so many first, to leave at most 256 a row.
};

struct ShiftedRowsParams {
  Slices slices;
  Divisor padded_run_length;
  uint64_t tail_mask[4];  // The bytes that count of a slice that ends early.
};

// Input that is copied to shared memory: one contiguous range, or several.
struct Staging {
  int64_t bytes;
  int64_t pitch;  // Bytes from one range to the next there, or 0 if there is only one.
  SmallDivisor threads_per_range;
};

struct StagedRunsParams {
  Slices slices;
  Divisor run_length;
  SmallDivisor small_run_length;
  Staging staging;
};

// A block's threads, across the columns and down them. It may have spare ones.
struct ColumnThreads {
  SmallDivisor across;
  int64_t down;
  int64_t rows_each;
};

struct ColumnsParams {
  ColumnThreads threads;
  Divisor vectors_per_outer;
  int64_t prefetch_neighbours;  // What lies beside a load is wanted soon, by another instruction.
};

struct NarrowColumnsParams {
  int64_t outers_per_block;
  SmallDivisor columns;  // `inner`.
  SmallDivisor subtrees_per_column;
  int64_t subtree_length;
};

struct StagedColumnsParams {
  SmallDivisor outers_per_block;
  SmallDivisor words_per_strip;
  Divisor strips_per_outer;
  int64_t subtrees_per_tile;
  int64_t subtree_length;
  int64_t stages_results;  // Each thread finishes its own columns, and `out` is dense.
  Staging staging;
};

constexpr int kFoldLoads = 8, kProgressBytes = 16, kMaxConcurrentFoldThreads = 1024;

struct FoldParams {
  int64_t splits_per_chunk;  // 1 if there is no order to keep.
};

// The strided kernel's launcher takes this alone, and plans the rest.
struct StridedParams {
  View view;
  Recipe recipe;
  int64_t multiprocessors;
  Pdl pdl;
  int64_t concurrent_fold_rows, concurrent_fold_chunks;  // At most, and at least.
};

}  // namespace redux::cuda
