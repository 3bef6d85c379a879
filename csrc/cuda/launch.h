// What the parameters of every CUDA kernel are made of.
#pragma once

#include "common/basics.h"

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

// Programmatic dependent launch (sm_90 and later): a kernel starts before the previous one ends.
enum class Pdl : int64_t {
  kOff,
  kWait,    // It waits for the previous kernel before it touches memory.
  kNoWait,  // It needs nothing from the previous kernel. An extra, last block waits for that one.
};

struct LaunchConfig {
  int64_t blocks, block_x, block_y, block_z, shared_bytes;
  Pdl pdl;
  int64_t cluster_blocks;
};

// For the current device: the architecture that its code was compiled for (90 for sm_90), and the
// most blocks that it runs as a cluster. Returns an error if this build has no code for it.
const char* query_device(int* architecture, int* cluster_blocks);

}  // namespace redux::cuda
