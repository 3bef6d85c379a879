// What host and device code share. Every field of a struct that Python fills is 8 bytes wide, so
// that it can be packed as a flat list of integers. A test holds each against its Python twin.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define REDUX_INLINE __host__ __device__ __forceinline__
#else
#define REDUX_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define REDUX_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define REDUX_UNROLL
#else
#define REDUX_UNROLL _Pragma("GCC unroll 4")
#endif

namespace redux {

// A sum is a tree within each chunk of this many elements, and left to right across chunks.
constexpr int64_t kChunk = 8192;

enum class Scalar : int64_t { kU8, kI8, kI16, kI32, kI64, kF16, kBF16, kF32, kF64 };

template <class T>
REDUX_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
REDUX_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace redux
