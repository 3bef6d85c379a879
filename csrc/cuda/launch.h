// The structs that the parameters of every CUDA kernel are built from: a launch's configuration,
// and divisors that are prepared on the host. `_backends/cuda/launch.py` and `_backends/gpu.py`
// fill them in Python.
#pragma once

#include "common/basics.h"

namespace redux::cuda {

// The launch bound of most kernels.
constexpr int kMaxThreads = 256;
constexpr int kWarp = 32;

// Divides by `value` with a multiplication and a shift, since a GPU has no instruction for integer
// division. `divide` in kernel.cuh applies it to any dividend from 0 to 2^63 - 1. `value` must be
// positive.
struct Divisor {
  int64_t value;
  uint64_t magic;
  int64_t shift;
};

// Divides a non-negative n by `value` with one 32-bit multiplication, provided that `n * value <
// 2^31`. `magic` is 2^31 / value rounded up, and the quotient is `(2 * n * magic) >> 32`.
struct SmallDivisor {
  int64_t value, magic;
};

// How a launch uses programmatic dependent launch (sm_90 and later), which lets a kernel start
// before the previous one in its stream has ended.
enum class Pdl : int64_t {
  kOff,
  // The kernel waits for the previous one before it touches global memory.
  kWait,
  // The kernel runs beside the previous one. This is safe only if all that it reads was complete
  // before the previous kernel let it start. The grid needs one extra block: see `begin_launch`.
  kNoWait,
};

// A one-dimensional grid of `blocks`, each with `shared_bytes` of dynamic shared memory.
struct LaunchConfig {
  int64_t blocks, block_x, block_y, block_z, shared_bytes;
  Pdl pdl;
  int64_t cluster_blocks;  // 1 for a launch without clusters.
};

// Reports, for the current device, the architecture that its code was compiled for (90 for sm_90)
// and the most blocks that it can run as a cluster. Returns null, or an error if this build has no
// code for the device.
const char* query_device(int* architecture, int* cluster_blocks);

}  // namespace redux::cuda
