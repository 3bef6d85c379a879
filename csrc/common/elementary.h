// The float32 exp and log of docs/rows.md. Each step is one IEEE operation, so every processor
// gives the same bits.
#pragma once

#include <cmath>

#include "common/scalars.h"

namespace redux {

// The exp of x is `fraction` times `power`.
struct Exponential {
  float fraction, power;
};

// For x = units * kUnit, from -128 to 0. Scaling by a power of two changes no rounding. Below -88,
// `power` is 0 or negative.
template <int kUnit>
REDUX_INLINE Exponential exp_in_units(float units) {
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  constexpr float k1 = kUnit, k2 = k1 * k1, k3 = k2 * k1;
  const float shifted = fmaf(units, 0x1.715476p0f * k1, kShift), n = shifted - kShift;
  const float r = fmaf(n, 0x1.05c61p-29f / k1, fmaf(n, -0x1.62e43p-1f / k1, units));
  float p = fmaf(r, 0x1.6a242cp-10f * k3 * k3, 0x1.1239e8p-7f * k3 * k2);
  p = fmaf(p, r, 0x1.5558f2p-5f * k2 * k2);
  p = fmaf(p, r, 0x1.555492p-3f * k3);
  p = fmaf(p, r, 0x1.fffffcp-2f * k2);
  p = fmaf(p, r, k1);
  p = fmaf(p, r, 1.0f);
  return {p, same_bits<float>(same_bits<uint32_t>(shifted) << 23)};
}

// For x <= 0, or NaN.
REDUX_INLINE float exp_of(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0fC2B00000;" : "+f"(x));
#else
  x = x < -88.0f ? -88.0f : x;
#endif
  const auto [fraction, power] = exp_in_units<1>(x);
  return fraction * power;
}

// `exp_of(x - m)` for x <= m, if m is finite. A GPU saves an instruction, since it can clamp any
// result to [0, 1] for nothing.
REDUX_INLINE float exp_below(float x, float m) {
#ifdef __CUDA_ARCH__
  float units, result;
  asm("fma.rn.sat.f32 %0, %1, 0fBC000000, %2;" : "=f"(units) : "f"(x), "f"(m * (1.0f / 128)));
  const auto [fraction, power] = exp_in_units<-128>(units);
  asm("mul.rn.sat.f32 %0, %1, %2;" : "=f"(result) : "f"(fraction), "f"(power));
  return result;
#else
  return exp_of(x - m);
#endif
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
