// The parameters of the CUDA row kernels, which _operators/rows/cuda/ plans and packs.
//
// A formula (common/rows/formulas.h) makes several passes over each row. The four kernels differ in
// where the data stays between those passes, and in whether it lies along rows or down columns:
//
//                    rows                       columns of an (outer, length, inner) tensor
//   registers        Row (row.cuh)              Column (columns.cu)
//   shared memory    LongRow (long_row.cuh)     Strip (strip.cuh)
//
// Each of those files defines the terms that its parameters use.
#pragma once

#include "common/rows/problem.h"
#include "cuda/launch.h"

namespace redux::cuda {

// A block is (threads of a row, rows). A row has a power of two up to a warp, or whole warps.
struct RowParams {
  LaunchConfig config;
  rows::Rows rows;
  int64_t stripes;  // How many vectors each thread holds: a power of two.
  int64_t steps;    // How many rows the same threads take in turn: a power of two.
  // If not 0, the row this much further on is brought to the L2 cache, so that memory stays busy
  // while the registers are full.
  int64_t prefetch_rows;
  SmallDivisor parameter_grad_vectors;  // The float4s of all a norm's parameter gradients.
};

// A cluster takes a row, a piece to each block. A lone block takes as many pieces as it needs.
struct LongRowParams {
  LaunchConfig config;
  rows::Rows rows;
  int64_t piece;          // In elements: whole tiles, and whole chunks if a block takes several.
  int64_t prefetch_rows;  // As in RowParams.
};

// A block is (columns, threads down each). The first is a power of two, and they make whole warps.
struct ColumnsParams {
  LaunchConfig config;
  rows::Rows rows;
  Divisor inner;
};

// Where a Strip keeps its arrays, in bytes from the start of shared memory. The input comes first.
struct StripMemory {
  int64_t input_pitch, grad_pitch;  // From line to line of a strip, or else from outer to outer.
  int64_t grad;
  int64_t out;              // The results of whole outers, before they are stored in vectors.
  int64_t parameters;       // A norm's weight, and then its bias, as floats.
  int64_t parameter_grads;  // Each row's terms of their gradients.
  int64_t run_totals;       // Two arrays of (run, column), which reductions use in turn.
  int64_t piece_totals;     // (piece of a round, column).
  int64_t inbox;            // Two arrays of (block of the cluster, column), also used in turn.
};

// A block takes some whole outers, or a strip of one.
struct StripParams {
  LaunchConfig config;
  rows::Rows rows;
  Divisor strips;       // How many strips an outer is cut into.
  int64_t all_outers;   // How many outers the tensor has,
  int64_t outers;       // and how many a block takes.
  SmallDivisor across;  // A block's columns in each of its outers.
  SmallDivisor width;   // All of a block's columns: `outers * across`.
  SmallDivisor down;    // How many threads share a column.
  int64_t steps;        // How many columns a thread takes in turn, if one run holds a column.
  // In each round a block takes `pieces` pieces of `piece` lines in turn, and the cluster's next
  // block takes those after them. Both are powers of two, unless one piece is the whole length.
  int64_t piece, pieces;
  int64_t visits;     // How many pieces each block stages in a pass, in whole rounds.
  int64_t run_lines;  // How far into a run any thread must look: 32, unless the columns are short.
  // A thread starts its run at line `(outer * rotation_per_outer + run) & rotation_mask`.
  int64_t rotation_per_outer, rotation_mask;
  SmallDivisor threads_per_range;      // For `stage` in cuda/memory/staging.cuh.
  SmallDivisor parameter_grad_floats;  // The floats of all a norm's parameter gradients.
  StripMemory memory;
};

// Adds `chunks` rows of `width` floats from top to bottom.
struct FoldRowsParams {
  LaunchConfig config;
  int64_t chunks, width;
};

// One block takes the sum or the mean of cross-entropy's losses, which it is given as its `input`.
struct TotalLossParams {
  LaunchConfig config;
  rows::Rows rows;
};

enum class RowsKernel { kRow, kLongRow, kStrip };

// Returns one of those three kernels for these rows, whose elements are of type `In`. kernel.cuh
// defines it, and each `In` is compiled in a file of its own.
template <class In>
const void* find_rows_kernel(RowsKernel kernel, const rows::Rows& rows);

}  // namespace redux::cuda
