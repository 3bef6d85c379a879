// The few definitions that all host and device code needs.
//
// Every field of a struct that Python fills is 8 bytes wide, enums included, so that the struct can
// be packed as a flat list of integers. tests/backends/test_structs.py checks that the two
// languages agree on each field.
#pragma once

#include <cstdint>

// Marks a function that is always inlined, and that nvcc compiles for both host and device.
#ifdef __CUDACC__
#define REDUX_INLINE __host__ __device__ __forceinline__
#else
#define REDUX_INLINE inline __attribute__((always_inline))
#endif

// Unrolls the next loop: fully on a GPU, and four times in the CPU's kernels.
#ifdef __CUDA_ARCH__
#define REDUX_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define REDUX_UNROLL
#else
#define REDUX_UNROLL _Pragma("GCC unroll 4")
#endif

namespace redux {

// Every backend sums a row in the same order, called the fixed order (docs/order.md). It cuts the
// row into chunks of this many elements, sums each chunk as a binary tree, and then adds the
// chunks' totals from left to right.
constexpr int64_t kChunk = 8192;

// A tag for each dtype that kernels are compiled for. Unlike c10::Scalar, it holds no value. Python
// passes bool as kU8.
enum class Scalar : int64_t { kU8, kI8, kI16, kI32, kI64, kF16, kBF16, kF32, kF64 };

// Like std::min, which device code cannot call.
template <class T>
REDUX_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

// Divides and rounds up, for a >= 0 and b > 0.
template <class T>
REDUX_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace redux
