// What Python tells a kernel. Every field is 8 bytes wide, so that Python can pack a struct as a
// flat list of integers; torch_reduce_ops/_backends/native.py writes them in this order.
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
constexpr int kAddRank = 4;

enum class Scalar : int64_t { kU8, kI8, kI16, kI32, kI64, kF16, kBF16, kF32, kF64 };
enum class Lift : int64_t { kSame, kDropNan, kAbs, kSquare, kNonZero };
enum class Combine : int64_t { kAdd, kMultiply, kMax, kMin, kOr, kAnd, kXor, kArgMax, kArgMin };
enum class Finish : int64_t { kNone, kDivideByLength, kSquareRoot };

struct Recipe {
  Scalar element;
  Scalar result;
  Lift lift;
  Combine combine;
  Finish finish;
};

// One result for each (outer, inner). Strides count elements. A row is `length / run_length` runs,
// `run_stride` apart; there is more than one run only where `reduce_stride` is 1.
struct Geometry {
  int64_t outer, inner, length;
  int64_t outer_stride, inner_stride, reduce_stride;
  int64_t out_outer_stride, out_inner_stride;
  int64_t run_length, run_stride;
};

// Dims run from the fastest to the slowest; unused ones have size 1.
struct AddGeometry {
  int64_t sizes[kAddRank];
  int64_t left_strides[kAddRank];
  int64_t right_strides[kAddRank];
  int64_t out_strides[kAddRank];
};

template <class T>
REDUX_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
REDUX_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace redux
