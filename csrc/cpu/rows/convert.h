// Between a row's own dtype and float32.
#pragma once

#include "cpu/halves.h"
#include "cpu/vectorize.h"

namespace redux::cpu {

template <class From, class To>
REDUX_INLINE void convert_each(const From* __restrict from, To* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<To, BFloat16>) {
      // With no branch, so that it vectorizes.
      const uint32_t bits = same_bits<uint32_t>(from[i]);
      const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      to[i].x = from[i] != from[i] ? 0x7fc0 : rounded;
    } else {
      to[i] = To(from[i]);
    }
  }
}

#ifdef REDUX_CONVERTS_HALVES
REDUX_CONVERTS_HALVES inline void convert_eight(const Half* from, float* to) {
  _mm256_storeu_ps(to, widen_eight(from));
}

REDUX_CONVERTS_HALVES inline void convert_eight(const float* from, Half* to) {
  const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), halves);
}

template <class From, class To>
REDUX_CONVERTS_HALVES void convert_halves(const From* from, To* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) convert_eight(from + i, to + i);
  convert_each(from + i, to + i, count - i);
}
#endif

template <class From, class To>
void convert(const From* from, To* to, int64_t count) {
#ifdef REDUX_CONVERTS_HALVES
  if constexpr (std::is_same_v<From, Half> || std::is_same_v<To, Half>) {
    if (converts_halves()) return convert_halves(from, to, count);
  }
#endif
  vectorized<convert_each<From, To>>()(from, to, count);
}

// Elements [first, first + count) as floats: where they are, or else in `spare`.
inline const float* as_floats(const void* base, Scalar dtype, int64_t first, int64_t count,
                              float* spare) {
  if (dtype == Scalar::kF32) return static_cast<const float*>(base) + first;
  if (dtype == Scalar::kF16) convert(static_cast<const Half*>(base) + first, spare, count);
  if (dtype == Scalar::kBF16) convert(static_cast<const BFloat16*>(base) + first, spare, count);
  return spare;
}

inline void store_floats(const float* values, void* base, Scalar dtype, int64_t first,
                         int64_t count) {
  if (dtype == Scalar::kF32) convert(values, static_cast<float*>(base) + first, count);
  if (dtype == Scalar::kF16) convert(values, static_cast<Half*>(base) + first, count);
  if (dtype == Scalar::kBF16) convert(values, static_cast<BFloat16*>(base) + first, count);
}

}  // namespace redux::cpu
