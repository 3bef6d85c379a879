// Converts float16 with the F16C instructions of x86, which compilers do not use in a vectorized
// loop by themselves.
//
// REDUX_CONVERTS_HALVES is defined only on x86. It marks a function that may use those
// instructions, and that must be called only if `converts_halves()` is true.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>

#include "common/scalars.h"

#define REDUX_CONVERTS_HALVES __attribute__((target("avx2,f16c"), flatten))

namespace redux::cpu {

inline bool converts_halves() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
}

// Loads eight halves as floats.
REDUX_CONVERTS_HALVES inline __m256 widen_eight(const Half* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}

// Rounds eight floats, and stores them as halves.
REDUX_CONVERTS_HALVES inline void narrow_eight(__m256 floats, Half* halves) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(halves),
                   _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace redux::cpu
#endif
