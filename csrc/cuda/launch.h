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
// division. `divide` in kernel.cuh applies it to any dividend below 2^63.
struct Divisor {
  int64_t value;
  uint64_t magic;
  int64_t shift;
};

// Divides with one 32-bit multiplication, for dividends whose product with `value` is below 2^31.
struct SmallDivisor {
  int64_t value, magic;
};

// How a launch uses programmatic dependent launch (sm_90 and later), which lets a kernel start
// before the previous one in its stream has ended.
enum class Pdl : int64_t {
  kOff,
  kWait,    // It waits for the previous kernel before it touches memory.
  kNoWait,  // It needs nothing from the previous kernel. An extra, last block waits for that one.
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
