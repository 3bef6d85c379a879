// The float32 exp and log of docs/rows.md. Each step is one IEEE operation, so every processor
// gives the same bits.
#pragma once

#include <cmath>

#include "common/scalars.h"

namespace redux {

// For x <= 0, or NaN.
REDUX_INLINE float exp_of(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0fC2B00000;" : "+f"(x));
#else
  x = x < -88.0f ? -88.0f : x;
#endif
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  const float shifted = fmaf(x, 0x1.715476p0f, kShift), n = shifted - kShift;
  const float r = fmaf(n, 0x1.05c61p-29f, fmaf(n, -0x1.62e43p-1f, x));
  float p = fmaf(r, 0x1.6a242cp-10f, 0x1.1239e8p-7f);
  p = fmaf(p, r, 0x1.5558f2p-5f);
  p = fmaf(p, r, 0x1.555492p-3f);
  p = fmaf(p, r, 0x1.fffffcp-2f);
  p = fmaf(p, r, 1.0f);
  p = fmaf(p, r, 1.0f);
  return p * same_bits<float>(same_bits<uint32_t>(shifted) << 23);
}

// For finite x >= 1, or NaN.
REDUX_INLINE float log_of(float x) {
  // x is 2^n * (1 + f), with 1 + f between the roots of 1/2 and 2.
  const uint32_t bits = same_bits<uint32_t>(x), n = (bits - 0x3f3504f3) >> 23;
  const float f = same_bits<float>(bits - (n << 23)) - 1.0f;
  const float z = f / (f + 2.0f), w = z * z;
  const float series = w * (2.0f / 3 + w * (2.0f / 5 + w * (2.0f / 7 + w * (2.0f / 9))));
  const float small = (f - z * (f - series)) + float(n) * 0x1.7f7d1cp-20f;
  return x != x ? x : small + float(n) * 0x1.62e4p-1f;
}

}  // namespace redux
