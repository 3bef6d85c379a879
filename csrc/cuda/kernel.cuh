// The helpers that every CUDA kernel needs: ordering against the previous launch, fast integer
// division, dynamic shared memory, and the host's call that launches it.
//
// On sm_90 and later, kernels use programmatic dependent launch: each may start, and work out its
// addresses, while the previous kernel in the stream is still ending. So a kernel must wait for
// that one before it first touches global memory, usually by calling `begin_launch`.
#pragma once

#include <cuda_runtime.h>

#include "common/scalars.h"
#include "cuda/launch.h"

#define REDUX_DEVICE __device__ __forceinline__

namespace redux::cuda {

// The minimum number of blocks per multiprocessor, for the second argument of __launch_bounds__.
// Four blocks of kMaxThreads share 65536 registers, so the compiler may use 64 per thread. Without
// this hint it minimizes registers, and waits for the first loads of a thread before issuing the
// rest.
constexpr int kMinBlocksFor64Registers = 4;

// Blocks until the previous kernel has ended, and its writes are visible.
REDUX_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Allows the next kernel to start, once every block of this one has called it or ended.
REDUX_DEVICE void let_next_launch_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Brings the kernel's parameters into the constant cache, by reading a word of each cache line.
// Doing so before the wait hides those misses behind the previous kernel.
template <class Params>
REDUX_DEVICE void fetch_into_cache(const Params& params) {
  constexpr int kLineWords = 16, kWords = sizeof(Params) / 4;
  const auto* words = reinterpret_cast<const uint32_t*>(&params);
  uint32_t checksum = gridDim.x ^ words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) checksum ^= words[i];
  if (checksum == ~0u) __nanosleep(0);  // Without some effect, the reads would be dropped.
}

// Waits for the previous kernel as `params.config.pdl` asks, and lets the next one start. Returns
// whether this block has work to do.
//
// Under Pdl::kNoWait, the working blocks skip the wait. The host must then add one extra block to
// the grid, as `launch_with_folds` in reduce/reduce.cu does. That last block only waits, and gets
// false. A kernel that is never launched with kNoWait may ignore the result.
template <class Params>
REDUX_DEVICE bool begin_launch(const Params& params) {
  const bool skips_wait = params.config.pdl == Pdl::kNoWait;
  fetch_into_cache(params);
  // The wait comes first, so that by the time the next kernel starts, the previous one has ended.
  // That is what allows the next kernel to use kNoWait.
  if (!skips_wait) wait_for_previous_launch();
  let_next_launch_start();
  if (!skips_wait || blockIdx.x < gridDim.x - 1) return true;
  // Later kernels wait only for this launch, so it must not end before the previous one.
  wait_for_previous_launch();
  return false;
}

template <class Integer>
struct Division {
  Integer quotient, remainder;
};

// Divides by a divisor that the host has prepared (launch.h). Requires `0 <= value < 2^63`.
REDUX_DEVICE Division<int64_t> divide(int64_t value, const Divisor& divisor) {
  const int64_t quotient = (__umul64hi(value, divisor.magic) + value) >> int(divisor.shift);
  return {quotient, value - quotient * divisor.value};
}

// Divides in 32 bits. Requires `value >= 0` and `value * divisor.value < 2^31`.
REDUX_DEVICE Division<int> divide(int value, const SmallDivisor& divisor) {
  const int quotient = __umulhi(2 * value, uint32_t(divisor.magic));
  return {quotient, value - quotient * int(divisor.value)};
}

// Returns the base-2 logarithm of a power of two.
REDUX_DEVICE int log2_of(int value) { return 31 - __clz(value); }

// Returns the start of the block's dynamic shared memory, which is aligned to 16 bytes.
template <class T>
REDUX_DEVICE T* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// Returns `shared_memory<char>()`, with the address kept in a register. Otherwise the compiler
// would compute it again in each branch.
REDUX_DEVICE char* shared_memory_in_register() {
  uint32_t address = __cvta_generic_to_shared(shared_memory<char>());
  asm volatile("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Stores a value that another block may be reading at the same time. A plain store would be a data
// race. T must be 4 or 8 bytes wide.
template <class T>
REDUX_DEVICE void store_relaxed(T* address, T value) {
  const auto bits = same_bits<Bits<T>>(value);
  if constexpr (sizeof(T) == 4) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(bits));
  } else {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(address), "l"(bits));
  }
}

// Returns the text of a CUDA error, or null for success, which is what a launcher returns.
inline const char* error_message(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // Reported here, so the next call must not see it again.
  return cudaGetErrorString(error);
}

// Launches `kernel(*argument)` on the stream, and returns null or an error. It blocks while the
// device's queue is full.
inline const char* launch(const void* kernel, const LaunchConfig& config, void* argument,
                          void* stream) {
  if (config.blocks > INT32_MAX) return error_message(cudaErrorInvalidConfiguration);
  cudaLaunchAttribute attributes[2]{};
  unsigned attribute_count = 0;
  if (config.pdl != Pdl::kOff) {
    attributes[attribute_count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[attribute_count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (config.cluster_blocks > 1) {
    attributes[attribute_count].id = cudaLaunchAttributeClusterDimension;
    attributes[attribute_count++].val.clusterDim = {unsigned(config.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t native_config{dim3(config.blocks),
                                         dim3(config.block_x, config.block_y, config.block_z),
                                         size_t(config.shared_bytes),
                                         cudaStream_t(stream),
                                         attributes,
                                         attribute_count};
  return error_message(cudaLaunchKernelExC(&native_config, kernel, &argument));
}

}  // namespace redux::cuda
