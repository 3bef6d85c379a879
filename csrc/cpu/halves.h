// float16 through the processor's own conversions, which compilers do not use in a vector loop.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>

#include "common/scalars.h"

#define REDUX_CONVERTS_HALVES __attribute__((target("avx2,f16c"), flatten))

namespace redux::cpu {

inline bool converts_halves() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
}

REDUX_CONVERTS_HALVES inline __m256 widen_eight(const Half* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}

}  // namespace redux::cpu
#endif
