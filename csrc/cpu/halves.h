// float16 through the processor's own conversions, which compilers do not use in a vector loop.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>

#include "cpu/eights.h"

#define REDUX_CONVERTS_HALVES __attribute__((target("avx2,f16c"), flatten))

namespace redux::cpu {

inline bool converts_halves() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
}

REDUX_CONVERTS_HALVES inline __m256 widen_eight(const Half* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}

REDUX_CONVERTS_HALVES inline void add_halves(const Half* left, const Half* right, Half* out,
                                             int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 sums = widen_eight(left + i) + widen_eight(right + i);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i),
                     _mm256_cvtps_ph(sums, _MM_FROUND_TO_NEAREST_INT));
  }
  for (; i < count; ++i) out[i] = add_elements(left[i], right[i]);
}

// As lift_eights, for float32 accumulators.
template <class R>
REDUX_CONVERTS_HALVES void lift_eights_of_halves(const char* first, int64_t count, char* accs) {
  const auto* elements = reinterpret_cast<const Half*>(first);
  visit_groups<8>(elements, count, [&](int64_t i) REDUX_CONVERTS_HALVES {
    float lifted[64];
#pragma GCC unroll 8
    for (int j = 0; j < 64; j += 8) _mm256_storeu_ps(lifted + j, widen_eight(elements + 8 * i + j));
    for (float& value : lifted) value = R::lift(value, 0);
    const auto totals = Lanewise<typename R::Operation>::eights(lifted);
    std::memcpy(accs + i * sizeof(float), &totals, sizeof(totals));
  });
}

}  // namespace redux::cpu
#endif
