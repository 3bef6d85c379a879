// Converts floats between the dtype in which a tensor stores them and the dtype of the arithmetic.
// The arithmetic is in float32 for 16-bit floats. `Scalar` is the enum of dtypes.
#pragma once

#include "cpu/halves.h"
#include "cpu/vectorize.h"

namespace redux::cpu {

// Returns the size in bytes of one element. `dtype` must be a floating-point dtype.
REDUX_INLINE int64_t size_of(Scalar dtype) {
  return dtype == Scalar::kF64 ? 8 : dtype == Scalar::kF32 ? 4 : 2;
}

// Converts one value, and rounds to the nearest, with ties to even.
template <class To, class From>
REDUX_INLINE To converted(From value) {
  if constexpr (std::is_same_v<To, BFloat16>) {
    // Unlike BFloat16's own constructor, this code has no branch, so loops over it are vectorized.
    // The upper 16 bits are kept. Adding 0x7fff carries into them if the lower bits are above the
    // halfway point, and adding the lowest kept bit as well rounds a tie to even.
    constexpr uint32_t kQuietNan = 0x7fc00000;
    const uint32_t bits = same_bits<uint32_t>(value);
    const uint32_t rounded = value != value ? kQuietNan : bits + 0x7fff + ((bits >> 16) & 1);
    return BFloat16(rounded >> 16, BFloat16::from_bits());
  } else {
    return To(value);
  }
}

template <class From, class To>
REDUX_INLINE void convert_loop(const From* __restrict from, To* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = converted<To>(from[i]);
}

#ifdef REDUX_F16C
REDUX_F16C inline void convert_eight(const Half* from, float* to) {
  _mm256_storeu_ps(to, widen_eight(from));
}

REDUX_F16C inline void convert_eight(const float* from, Half* to) {
  narrow_eight(_mm256_loadu_ps(from), to);
}

template <class From, class To>
REDUX_F16C void convert_halves(const From* from, To* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) convert_eight(from + i, to + i);
  convert_loop(from + i, to + i, count - i);
}
#endif

// Converts `count` contiguous values, with the best instructions that this processor has. The two
// arrays must not overlap.
template <class From, class To>
void convert(const From* from, To* to, int64_t count) {
#ifdef REDUX_F16C
  if constexpr (std::is_same_v<From, Half> || std::is_same_v<To, Half>) {
    if (has_f16c()) return convert_halves(from, to, count);
  }
#endif
  static const auto loop = widest<convert_loop<From, To>>();
  loop(from, to, count);
}

// `load_floats` and `store_floats` convert between float and a dtype that is known only at run
// time, which must be float32, float16 or bfloat16. They are not inlined, since every caller would
// then carry a copy of their loops for each instruction set.
__attribute__((noinline)) inline void load_floats(const void* from, Scalar dtype, int64_t count,
                                                  float* to) {
  if (dtype == Scalar::kF32) convert(static_cast<const float*>(from), to, count);
  if (dtype == Scalar::kF16) convert(static_cast<const Half*>(from), to, count);
  if (dtype == Scalar::kBF16) convert(static_cast<const BFloat16*>(from), to, count);
}

__attribute__((noinline)) inline void store_floats(const float* from, Scalar dtype, int64_t count,
                                                   void* to) {
  if (dtype == Scalar::kF32) convert(from, static_cast<float*>(to), count);
  if (dtype == Scalar::kF16) convert(from, static_cast<Half*>(to), count);
  if (dtype == Scalar::kBF16) convert(from, static_cast<BFloat16*>(to), count);
}

// float64 is never converted. These overloads let one template serve both float and double.
inline void load_floats(const void* from, Scalar, int64_t count, double* to) {
  std::memcpy(to, from, count * sizeof(double));
}

inline void store_floats(const double* from, Scalar, int64_t count, void* to) {
  std::memcpy(to, from, count * sizeof(double));
}

// The dtype tag of T. T must be double, BFloat16 or float.
template <class T>
constexpr Scalar kDtype = std::is_same_v<T, double>     ? Scalar::kF64
                          : std::is_same_v<T, BFloat16> ? Scalar::kBF16
                                                        : Scalar::kF32;

}  // namespace redux::cpu
