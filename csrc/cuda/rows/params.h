#pragma once

#include "common/rows/problem.h"
#include "cuda/launch.h"

namespace redux::cuda {

enum class RowsKernel : int64_t {
  kAligned,   // The row stays in registers, and every vector is aligned and whole.
  kShifted,   // The same, for rows that start or end anywhere.
  kStreamed,  // One block reads the row again for each pass.
};

// Block: (threads of a row, rows). Those are a power of two up to a warp, or whole warps. A cluster
// shares one row.
struct RowsParams {
  RowsKernel kernel;
  LaunchConfig config;
  rows::Rows rows;
  int64_t
      group;  // Rows that each row of the block takes in turn: a power of two. See SubtreeStack.
};

// Block: (columns, threads down each). The first is a power of two, and they make whole warps.
struct ColumnsParams {
  LaunchConfig config;
  rows::Rows rows;
  Divisor inner;
};

// Adds `chunks` rows of floats from top to bottom.
struct FoldRowsParams {
  LaunchConfig config;
  int64_t chunks, width;
};

// Null if there is no such kernel. Each element type is compiled in a file of its own.
template <class Element>
const void* find_rows_kernel(const RowsParams& params);

}  // namespace redux::cuda
