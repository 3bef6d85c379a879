// What every kernel needs: its launch, its place in the stream, and index arithmetic.
#pragma once

#include <cuda_runtime.h>

#include "common/scalars.h"
#include "cuda/launch.h"

#define REDUX_DEVICE __device__ __forceinline__

namespace redux::cuda {

constexpr int kWarp = 32;

// A launch bound that allows 64 registers. Left to save registers, the compiler would wait for a
// thread's first loads before it issued the rest.
constexpr int kBlocksOf64Registers = 4;

REDUX_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

REDUX_DEVICE void let_next_launch_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel's parameters start outside the constant cache. Reading them before the wait hides those
// misses behind the previous kernel.
template <class Params>
REDUX_DEVICE void fetch_into_cache(const Params& params) {
  constexpr int kLineWords = 16, kWords = sizeof(Params) / 4;
  const auto* words = reinterpret_cast<const uint32_t*>(&params);
  uint32_t mixed = gridDim.x ^ words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) mixed ^= words[i];
  if (mixed == ~0u) __nanosleep(0);  // Without some effect, the reads would be dropped.
}

// Call it before touching global memory. Returns whether this block has work to do.
template <class Params>
REDUX_DEVICE bool begin_launch(const Params& params) {
  const bool early = params.config.pdl == Pdl::kNoWait;
  fetch_into_cache(params);
  // In this order, so that a later launch that does not wait still finds the input ready.
  if (!early) wait_for_previous_launch();
  let_next_launch_start();
  if (!early || blockIdx.x < gridDim.x - 1) return true;
  wait_for_previous_launch();  // So that this launch cannot end before the previous one.
  return false;
}

template <class Integer>
struct Division {
  Integer quotient, remainder;
};

REDUX_DEVICE Division<int64_t> divide(int64_t value, const Divisor& by) {
  const int64_t quotient = (__umul64hi(value, by.magic) + value) >> int(by.shift);
  return {quotient, value - quotient * by.value};
}

REDUX_DEVICE Division<int> divide(int value, const SmallDivisor& by) {
  const int quotient = __umulhi(2 * value, uint32_t(by.magic));
  return {quotient, value - quotient * int(by.value)};
}

// Of a power of two.
REDUX_DEVICE int log2_of(int value) { return 31 - __clz(value); }

template <class T>
REDUX_DEVICE T* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// The same, with the address held in a register. The compiler would compute it again in each
// branch.
REDUX_DEVICE char* pinned_shared_memory() {
  uint32_t address = __cvta_generic_to_shared(shared_memory<char>());
  asm volatile("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// A store that another block may read at any time. A plain one would be a data race.
template <class T>
REDUX_DEVICE void store_relaxed(T* address, T value) {
  const auto bits = same_bits<Bits<T>>(value);
  if constexpr (sizeof(T) == 4) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(bits));
  } else {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(address), "l"(bits));
  }
}

// Null for success.
inline const char* message(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // Reported here, so the next call must not see it again.
  return cudaGetErrorString(error);
}

// Launches `kernel(*argument)`. It blocks while the device's queue is full.
inline const char* launch(const void* kernel, const LaunchConfig& c, void* argument, void* stream) {
  if (c.blocks > INT32_MAX) return message(cudaErrorInvalidConfiguration);
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (c.pdl != Pdl::kOff) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (c.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(c.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(c.blocks),
                                  dim3(c.block_x, c.block_y, c.block_z),
                                  size_t(c.shared_bytes),
                                  cudaStream_t(stream),
                                  attributes,
                                  count};
  return message(cudaLaunchKernelExC(&config, kernel, &argument));
}

}  // namespace redux::cuda
