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

// The same in 32 bits, where the dividend times `value` is below 2^31.
struct SmallDivisor {
  int64_t value, magic;
};

// How a launch may overlap the one before it in the stream (sm_90 and later).
enum class Overlap : int64_t {
  kNone,
  kStartup,  // It starts early, and waits for the one before to end before it touches memory.
  kWork,     // It needs nothing from the one before. An extra, last block only waits for that one.
};

struct LaunchShape {
  int64_t blocks, block_x, block_y, block_z, shared_bytes;
  Overlap overlap;
  int64_t cluster;  // Blocks in each.
};

enum class ReduceKernel : int64_t {
  kTinyRows,
  kShortRows,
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
  kFold,
  kFoldAlongside,
  kFoldRest,
};

// A row may be cut into pieces, each reduced to a partial that the fold kernel then combines.
struct Pieces {
  int64_t length;      // Elements in a piece.
  int64_t count;       // Pieces in a row.
  int64_t per_chunk;   // Pieces in a chunk, for an ordered reducer.
  int64_t row_length;  // Elements in all of them, with the padding of any runs.
  int64_t rows_first;  // Whether neighbouring blocks take other rows, rather than other pieces.
  Divisor fastest;     // How many of those they take before the other changes.
};

// How a block covers its piece of some rows. Each family's header says which fields it reads.
struct Tile {
  int64_t rows;
  SmallDivisor across, down;
  int64_t depth;
};

// What a block holds of the input in shared memory at one time: one flat stretch, or many.
struct Slab {
  int64_t bytes;
  int64_t pitch;       // Bytes from one stretch to the next, or 0 if there is only one.
  SmallDivisor lanes;  // The threads that copy a stretch.
  SmallDivisor outers;
  int64_t holds_results;  // Each thread finishes its own columns, and `out` is dense.
};

struct CacheHints {
  int64_t evict_first;  // The input cannot stay in the L2 cache, but the result can.
  int64_t neighbours;   // What lies next to a load is wanted soon, but not by the same instruction.
};

struct ReducePlan {
  ReduceKernel kernel;
  LaunchShape shape;
  Recipe recipe;
  Geometry geometry;
  int64_t rows;                        // outer * inner.
  int64_t outer_jump, out_outer_jump;  // What an outer stride has beyond `inner` inner strides.
  int64_t span_bytes;                  // From the input's first byte to just past its last.
  int64_t stores_plainly;              // Row r's total only needs rounding, and goes to out[r].
  Pieces pieces;
  Tile tile;
  Slab slab;
  CacheHints hints;
  Divisor inner;
  // Runs: a padded run's length. Columns: the packs, or staged strips, that cover `inner`.
  Divisor period;
  uint64_t tail_mask[4];  // Shifted rows: the bytes that count of a segment that ends early.
};

enum class AddKernel : int64_t { kFlatPacks, kFlatShifted, kFlatScalars, kPacks, kScalars, kTiles };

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

// For the current device: the architecture that its code was compiled for (90 for sm_90), and the
// most blocks that it runs as a cluster. An error if this build has no code for it.
cudaError_t query_device(int* architecture, int* cluster_blocks);

}  // namespace redux::cuda
