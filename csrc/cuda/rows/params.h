// The row operators have four kernels, by where the data stays between a formula's passes:
//
//                    a row      many columns
//   registers        Row        Column
//   shared memory    LongRow    Strip
#pragma once

#include "common/rows/problem.h"
#include "cuda/launch.h"

namespace redux::cuda {

enum class RowsKernel { kRow, kLongRow, kStrip };

// Block: (threads of a row, rows). Those are a power of two up to a warp, or whole warps.
struct RowParams {
  LaunchConfig config;
  rows::Rows rows;
  int64_t stripes;  // Vectors for each thread: a power of two.
  int64_t steps;    // Rows that each row of the block takes in turn: a power of two.
  // If not 0, the row this much further on is brought to the L2 cache, so that memory stays busy
  // while the registers are full.
  int64_t rows_ahead;
  SmallDivisor term_vectors;  // Of the parameters' gradients, in each row.
};

// A cluster takes a row, a piece to each block. A lone block takes as many pieces as it needs.
struct LongRowParams {
  LaunchConfig config;
  rows::Rows rows;
  int64_t piece;  // Elements: whole tiles, and whole chunks if the block takes several.
  int64_t rows_ahead;
};

// Block: (columns, threads down each). The first is a power of two, and they make whole warps.
struct ColumnsParams {
  LaunchConfig config;
  rows::Rows rows;
  Divisor inner;
};

// Where a Strip keeps things, in bytes from the start of shared memory. The input comes first.
struct StripMemory {
  int64_t input_pitch, grad_pitch;  // From line to line of a strip, or else from outer to outer.
  int64_t grad, out, parameters, terms, subtrees, pieces, inbox;
};

// The tensor is (outer, length, inner). A block takes some whole outers, or a strip of one.
struct StripParams {
  LaunchConfig config;
  rows::Rows rows;
  Divisor strips;  // Of each outer.
  int64_t all_outers;
  int64_t outers;       // In a block.
  SmallDivisor across;  // Columns of each, in a block.
  SmallDivisor width;   // Columns in a block.
  SmallDivisor down;    // Threads on each column.
  int64_t steps;        // Columns that a thread takes in turn, if one run holds a column.
  // A block takes `pieces` of `piece` lines in turn, and the cluster's next block those after them.
  // Both are powers of two, unless one piece is the whole length.
  int64_t piece, pieces;
  int64_t visits;     // How many pieces that makes for each block, in whole rounds.
  int64_t run_lines;  // How far into a run any thread must look: 32, unless the columns are short.
  int64_t rotation_per_outer, rotation_mask;
  SmallDivisor threads_per_range, terms;
  StripMemory memory;
};

// Adds `chunks` rows of floats from top to bottom.
struct FoldRowsParams {
  LaunchConfig config;
  int64_t chunks, width;
};

// One block takes the sum or the mean of cross-entropy's losses, which are in scratch memory.
struct TotalLossParams {
  LaunchConfig config;
  rows::Rows rows;
};

// Each element type is compiled in a file of its own.
template <class Element>
const void* find_rows_kernel(RowsKernel kernel, const rows::Rows& rows);

}  // namespace redux::cuda
