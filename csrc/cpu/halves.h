// Converts between float16 ("halves") and float32 with the F16C instructions of x86. Compilers do
// not use those instructions in a vectorized loop by themselves.
//
// REDUX_F16C is defined only on x86. It marks a function that may use F16C and AVX2. Such a
// function may be called only if `has_f16c()` is true.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>

#include "common/scalars.h"

#define REDUX_F16C __attribute__((target("avx2,f16c"), flatten))

namespace redux::cpu {

inline bool has_f16c() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }

// Loads eight halves as floats.
REDUX_F16C inline __m256 widen_eight(const Half* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}

// Rounds eight floats, and stores them as halves.
REDUX_F16C inline void narrow_eight(__m256 floats, Half* halves) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(halves),
                   _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace redux::cpu
#endif
