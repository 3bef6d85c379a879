// The CUDA backend's interface. Python plans each launch (torch_reduce_ops/_backends/cuda/) and
// packs these structs.
#pragma once

#include <cuda_runtime_api.h>

#include "common/arguments.h"

namespace redux::cuda {

constexpr int kMaxThreads = 256;

// Division by a constant, as a multiplication and a shift.
struct Divisor {
  int64_t value;
  uint64_t magic;
  int64_t shift;
};

// How a launch may overlap the one before it in the stream (sm_90 and later).
enum class Overlap : int64_t {
  kNone,
  kStartup,  // It starts early, and waits for the one before to end before it touches memory.
  kWork,     // It needs nothing from the one before, and waits for it only before it ends.
};

struct LaunchShape {
  int64_t blocks, block_x, block_y, block_z, shared_bytes;
  Overlap overlap;
};

enum class ReduceKernel : int64_t {
  kTinyRows,
  kShortRows,
  kShortRowsShifted,
  kLongRows,
  kLongRowsShifted,
  kLongRowsInRuns,
  kColumns,
  kColumnsShifted,
  kColumnsScalar,
  kNarrowColumns,
  kFold,
};

// A row may be cut into pieces, each reduced to a partial that the fold kernel then combines.
struct Pieces {
  int64_t length;     // Elements in a piece.
  int64_t count;      // Pieces in a row.
  int64_t per_chunk;  // Pieces in a chunk, for an ordered reducer.
  int64_t first;      // This launch covers the pieces from `first`,
  Divisor covered;    // and this many.
};

struct ReducePlan {
  ReduceKernel kernel;
  LaunchShape shape;
  Recipe recipe;
  Geometry geometry;
  int64_t span_bytes;  // From the input's first byte to just past its last.
  Pieces pieces;
  Divisor inner, run_length;
  Divisor rows;              // outer * inner.
  Divisor packs_per_outer;   // Column kernels: the threads that cover `inner`.
  Divisor blocks_per_piece;  // Column kernels.
  int64_t rows_per_block;    // Tiny rows; narrow columns count outers.
};

enum class AddKernel : int64_t { kFlatPacks, kFlatScalars, kPacks, kScalars, kTiles };

struct AddPlan {
  AddKernel kernel;
  LaunchShape shape;
  Scalar element;
  AddGeometry geometry;
  int64_t count;              // Packs or scalars in all.
  Divisor extents[kAddRank];  // The sizes, in packs, scalars or tiles.
};

cudaError_t launch_reduce(const ReducePlan& plan, const void* input, void* out, void* partials,
                          cudaStream_t stream);
cudaError_t launch_add(const AddPlan& plan, const void* left, const void* right, void* out,
                       cudaStream_t stream);

// The architecture that the code for the current device was compiled for (90 for sm_90), or an
// error if this build has none for it.
cudaError_t compiled_architecture(int* architecture);

}  // namespace redux::cuda
