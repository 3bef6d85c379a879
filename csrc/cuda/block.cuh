// What every kernel needs: its place in the stream, index arithmetic and warp shuffles.
#pragma once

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

// Each launch finds its argument cold. Read before the wait, the misses overlap the previous
// launch.
template <class Params>
REDUX_DEVICE void fetch_into_cache(const Params& params) {
  constexpr int kLineWords = 16, kWords = sizeof(Params) / 4;
  const auto* words = reinterpret_cast<const uint32_t*>(&params);
  uint32_t mixed = gridDim.x ^ words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) mixed ^= words[i];
  if (mixed == ~0u) __nanosleep(0);  // Without some effect, the reads would be dropped.
}

// Whether this block has work to do.
template <class Params>
REDUX_DEVICE bool begin_launch(const Params& params) {
  const bool early = params.shape.overlap == Overlap::kWork;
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

// The same, for a kernel that reaches it in many branches: left to itself, the compiler finds its
// address anew in each.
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

template <class Acc>
REDUX_DEVICE Acc shuffle_xor(Acc acc, int offset) {
  if constexpr (std::is_class_v<Acc>) {
    return {shuffle_xor(acc.value, offset), shuffle_xor(acc.index, offset)};
  } else {
    return __shfl_xor_sync(~0u, acc, offset);
  }
}

// Leaves each lane with the tree over its aligned group of `lanes`. Ascending offsets are what
// makes it the promised tree.
template <class Combiner, int kCount>
REDUX_DEVICE void combine_lanes(typename Combiner::Acc (&accs)[kCount], int lanes) {
#pragma unroll 1
  for (int offset = 1; offset < lanes; offset *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      accs[i] = Combiner::combine(accs[i], shuffle_xor(accs[i], offset));
    }
  }
}

template <class Combiner>
REDUX_DEVICE typename Combiner::Acc combine_lanes(typename Combiner::Acc acc, int lanes) {
  typename Combiner::Acc accs[1] = {acc};
  combine_lanes<Combiner>(accs, lanes);
  return accs[0];
}

// Launches `kernel(params)`.
inline cudaError_t launch(const void* kernel, const LaunchShape& shape, void* params,
                          cudaStream_t stream) {
  if (kernel == nullptr) return cudaErrorInvalidDeviceFunction;
  if (shape.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute attributes[2]{};
  int count = 0;
  if (shape.overlap != Overlap::kNone) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.block_x, shape.block_y, shape.block_z);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes;
  config.numAttrs = count;
  return cudaLaunchKernelExC(&config, kernel, &params);
}

}  // namespace redux::cuda
