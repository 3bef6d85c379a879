// The exp and log of docs/rows.md. Each step is one IEEE operation, so every processor gives the
// same bits.
#pragma once

#include <cmath>

#include "common/scalars.h"

namespace redux {

// The exp of x is `fraction` times `power`. The power of two is 2^24 too large and the fraction as
// much too small, so that both are normal numbers even where their product is a denormal.
struct Exponential {
  float fraction, power;
};

// For x = units * kUnit, from -128 to 0. Scaling by a power of two changes no rounding. Below
// -104.5, `power` is 0 or negative.
template <int kUnit>
REDUX_INLINE Exponential exp_in_units(float units) {
  // Adding this rounds to an integer, and leaves the power's biased exponent in the low bits.
  constexpr float kShift = 0x1.8p23f + 127 + 24;
  constexpr float k0 = 0x1p-24f, k1 = kUnit, k2 = k1 * k1, k3 = k2 * k1;
  const float shifted = fmaf(units, 0x1.715476p0f * k1, kShift), n = shifted - kShift;
  const float r = fmaf(n, 0x1.05c61p-29f / k1, fmaf(n, -0x1.62e43p-1f / k1, units));
  float p = fmaf(r, 0x1.6a242cp-10f * k0 * k3 * k3, 0x1.1239e8p-7f * k0 * k3 * k2);
  p = fmaf(p, r, 0x1.5558f2p-5f * k0 * k2 * k2);
  p = fmaf(p, r, 0x1.555492p-3f * k0 * k3);
  p = fmaf(p, r, 0x1.fffffcp-2f * k0 * k2);
  p = fmaf(p, r, k0 * k1);
  p = fmaf(p, r, k0);
  return {p, same_bits<float>(same_bits<uint32_t>(shifted) << 23)};
}

// For x <= 0, or NaN.
REDUX_INLINE float exp_of(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0fC2D10000;" : "+f"(x));  // -104.5
#else
  x = x < -104.5f ? -104.5f : x;
#endif
  const auto [fraction, power] = exp_in_units<1>(x);
#ifndef __CUDA_ARCH__
  // The product would round to 0 too, but some processors take long over an underflow.
  return fraction * (x == -104.5f ? 0.0f : power);
#else
  return fraction * power;
#endif
}

// For x <= 0, or NaN. Its power of two is 2^53 too large, as the float32 one's is 2^24.
REDUX_INLINE double exp_of(double x) {
  // Adding this rounds to an integer. With the bias, it leaves the power's exponent in the low
  // bits.
  constexpr double kShift = 0x1.8p52, kBias = 1023 + 53;
  x = x < -746 ? -746 : x;
  const double n = (x * 0x1.71547652b82fep0 + kShift) - kShift;
  const double r = (x - n * 0x1.62e42feep-1) - n * 0x1.a39ef35793c76p-33;
  double factorial = 6227020800, series = 1 / factorial;
#ifndef __CUDACC__
#pragma GCC unroll 16
#endif
  for (int power = 13; power > 2; --power) series = series * r + 1 / (factorial /= power);
  const double fraction = (1 + (r + r * r * series)) * 0x1p-53;
  return fraction * same_bits<double>(same_bits<uint64_t>(n + (kShift + kBias)) << 52);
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

REDUX_INLINE double exp_below(double x, double m) { return exp_of(x - m); }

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

REDUX_INLINE double log_of(double x) {
  const uint64_t bits = same_bits<uint64_t>(x), n = (bits - 0x3fe6a09e667f3bcd) >> 52;
  const double f = same_bits<double>(bits - (n << 52)) - 1;
  const double z = f / (f + 2), w = z * z;
  double series = 0;
  for (int term = 11; term > 0; --term) series = w * (series + 2.0 / (2 * term + 1));
  const double small = (f - z * (f - series)) + double(n) * 0x1.a39ef35793c76p-33;
  return x != x ? x : small + double(n) * 0x1.62e42feep-1;
}

}  // namespace redux
