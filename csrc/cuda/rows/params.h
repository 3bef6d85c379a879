// The parameters of the CUDA row kernels, which _operators/rows/cuda/ plans and packs.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as several passes
// over each row. The four kernels differ in where the data stays between those passes, and in
// whether it lies along rows or down columns:
//
//                    rows                       columns of an (outer, length, inner) tensor
//   registers        Row (row.cuh)              Column (columns.cu)
//   shared memory    LongRow (long_row.cuh)     Strip (strip.cuh)
//
// A vector is 16 bytes of elements. To stage data is to copy it to shared memory. A chunk is 8192
// elements, which a sum adds as one binary tree (docs/order.md). A Divisor or a SmallDivisor is a
// number, with the constants that divide by it quickly.
#pragma once

#include "common/rows/problem.h"
#include "cuda/launch.h"

namespace redux::cuda {

// `blockDim` is (threads per row, rows). The threads per row are a power of two up to 32, or else a
// multiple of 32.
struct RowParams {
  LaunchConfig config;
  rows::Rows rows;
  int64_t stripes;  // How many vectors each thread holds: a power of two.
  int64_t steps;    // How many rows the same threads take in turn: a power of two.
  // If not 0, the row this much further on is brought to the L2 cache, so that memory stays busy
  // while the registers are full.
  int64_t prefetch_rows;
  SmallDivisor parameter_grad_vectors;  // How many float4s all the parameters' gradients make.
};

// A cluster takes a row, and each of its blocks stages one contiguous piece of it. A block that has
// no cluster stages as many pieces as the row needs, one after another.
struct LongRowParams {
  LaunchConfig config;
  rows::Rows rows;
  // A piece's length: a multiple of 1024 elements, and whole chunks if a block takes several.
  int64_t piece;
  int64_t prefetch_rows;  // As in RowParams.
};

// `blockDim` is (columns, threads per column). The number of columns is a power of two, and a block
// consists of whole warps.
struct ColumnsParams {
  LaunchConfig config;
  rows::Rows rows;
  Divisor inner;
};

// The next two structs use these terms, for a tensor of shape (outer, length, inner):
//
//   outer   one (length, inner) matrix. A section is one row of that matrix.
//   strip   some neighbouring columns of one outer
//   piece   the sections that a block stages at a time
//   round   one step of a cluster down long columns, in which each block takes a few pieces
//   run     32 sections of one column, which one thread reduces
//
// Where a Strip keeps its arrays, in bytes from the start of shared memory. The input comes first.
struct StripMemory {
  // The bytes from one staged section of a strip to the next, or else from one outer to the next.
  int64_t input_pitch, grad_pitch;
  int64_t grad;
  int64_t out;              // The results of whole outers, before they are stored in vectors.
  int64_t parameters;       // A norm's weight, and then its bias, as floats.
  int64_t parameter_grads;  // Each row's terms of their gradients.
  int64_t run_totals;       // Two arrays of (run, column), which reductions use in turn.
  int64_t piece_totals;     // An array of (piece of a round, column).
  int64_t inbox;            // Two arrays of (block of the cluster, column), also used in turn.
};

// A block takes some whole outers, or a strip of one.
struct StripParams {
  LaunchConfig config;
  rows::Rows rows;
  Divisor strips;       // How many strips an outer is cut into.
  int64_t all_outers;   // How many outers the tensor has.
  int64_t outers;       // How many outers a block takes.
  SmallDivisor across;  // A block's columns in each of its outers.
  SmallDivisor width;   // All of a block's columns: `outers * across`.
  SmallDivisor down;    // How many threads share a column.
  int64_t steps;        // How many columns a thread takes in turn, if one run holds a column.
  // In each round a block takes `pieces` consecutive pieces of `piece` sections each, and the
  // cluster's next block takes those after them. Both numbers are powers of two, unless one piece
  // is the whole length.
  int64_t piece, pieces;
  int64_t visits;  // How many pieces each block stages in a pass, in whole rounds.
  int64_t
      run_sections;  // How far into a run any thread must look: 32, unless the columns are short.
  // To avoid bank conflicts, a thread starts its run at section `(outer * rotation_per_outer + run)
  // & rotation_mask`.
  int64_t rotation_per_outer, rotation_mask;
  SmallDivisor threads_per_range;      // How many threads stage each contiguous range.
  SmallDivisor parameter_grad_floats;  // How many floats all the parameters' gradients make.
  StripMemory memory;
};

// For the kernel that adds up a (chunks, width) matrix of floats from top to bottom.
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
