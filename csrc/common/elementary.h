// Our own exp, log and tanh, for the CPU and CUDA. A library's results differ between processors.
// Here each step is one IEEE operation, so all give the same bits. docs/rows.md lists the steps,
// and _core/elementary.py and _backends/triton/elementary.py perform the same steps.
//
// exp splits x into n * ln(2) + r with an integer n, and returns 2^n times a polynomial in r. ln(2)
// is the sum of a high and a low part, so that r keeps its digits.
#pragma once

#include <cmath>

#include "common/scalars.h"

namespace redux {

// The exp of x is `fraction` times `power`. `power` is scaled up by 2^24 and `fraction` is scaled
// down by 2^24, so that both are normal numbers even where their product is a denormal.
struct Exponential {
  float fraction, power;
};

// Returns the float32 exp of x = units * kUnit, for x from -128 to 0. kUnit is a power of two or
// the negative of one, so folding it into the constants changes no rounding. Below -104.5, `power`
// is 0 or negative.
template <int kUnit>
REDUX_INLINE Exponential exp_in_units(float units) {
  // Adding this rounds to an integer, and leaves the power's biased exponent in the low bits.
  constexpr float kShift = 0x1.8p23f + 127 + 24;
  // k0 scales the fraction down by 2^24, and k1 to k3 are the powers of kUnit.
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

// Returns exp(x), for x <= 0 or NaN. From -104.5 down, that rounds to 0.
REDUX_INLINE float exp_of(float x) {
#ifdef __CUDA_ARCH__
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0fC2D10000;" : "+f"(x));  // -104.5
#else
  x = x < -104.5f ? -104.5f : x;
#endif
  const auto [fraction, power] = exp_in_units<1>(x);
  return fraction * power;
#else
  // Some processors are slow to compute a result that underflows. So for such an x, this computes
  // exp(0) and clears its bits. A conditional would compile to several comparisons and blends.
  const uint32_t kept_bits = -uint32_t(!(x <= -104.5f));
  const auto [fraction, power] =
      exp_in_units<1>(same_bits<float>(same_bits<uint32_t>(x) & kept_bits));
  return same_bits<float>(same_bits<uint32_t>(fraction * power) & kept_bits);
#endif
}

// Returns exp(x) in float64, for x <= 0 or NaN, from a Taylor series. The power of two is scaled up
// by 2^53 and the fraction down, so that both are normal numbers.
REDUX_INLINE double exp_of(double x) {
  // Adding kShift rounds to an integer. With kBias, the low bits are then the power's exponent.
  constexpr double kShift = 0x1.8p52, kBias = 1023 + 53;
  x = x < -746 ? -746 : x;
  const double n = (x * 0x1.71547652b82fep0 + kShift) - kShift;
  const double r = (x - n * 0x1.62e42feep-1) - n * 0x1.a39ef35793c76p-33;
  double factorial = 6227020800, series = 1 / factorial;  // 13!
#ifndef __CUDACC__
#pragma GCC unroll 16
#endif
  for (int degree = 13; degree > 2; --degree) series = series * r + 1 / (factorial /= degree);
  const double fraction = (1 + (r + r * r * series)) * 0x1p-53;
  return fraction * same_bits<double>(same_bits<uint64_t>(n + (kShift + kBias)) << 52);
}

// Returns `exp_of(x - max)`, for x <= max and a finite `max`. A GPU saves an instruction, since it
// can clamp any result to [0, 1] at no cost: one fma gives (max - x) / 128, already clamped.
REDUX_INLINE float exp_below(float x, float max) {
#ifdef __CUDA_ARCH__
  float units, result;
  asm("fma.rn.sat.f32 %0, %1, 0fBC000000, %2;" : "=f"(units) : "f"(x), "f"(max * (1.0f / 128)));
  const auto [fraction, power] = exp_in_units<-128>(units);
  asm("mul.rn.sat.f32 %0, %1, %2;" : "=f"(result) : "f"(fraction), "f"(power));
  return result;
#else
  return exp_of(x - max);
#endif
}

REDUX_INLINE double exp_below(double x, double max) { return exp_of(x - max); }

// Returns log(x), for finite x >= 1 or NaN.
REDUX_INLINE float log_of(float x) {
  // x is 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) is 2 * atanh(z),
  // which has a series in z * z.
  const uint32_t bits = same_bits<uint32_t>(x), n = (bits - 0x3f3504f3) >> 23;
  const float f = same_bits<float>(bits - (n << 23)) - 1.0f;
  const float z = f / (f + 2.0f), w = z * z;
  const float series = w * (2.0f / 3 + w * (2.0f / 5 + w * (2.0f / 7 + w * (2.0f / 9))));
  const float small = (f - z * (f - series)) + float(n) * 0x1.7f7d1cp-20f;
  return x != x ? x : small + float(n) * 0x1.62e4p-1f;
}

// Does the same in float64, with a longer series.
REDUX_INLINE double log_of(double x) {
  const uint64_t bits = same_bits<uint64_t>(x), n = (bits - 0x3fe6a09e667f3bcd) >> 52;
  const double f = same_bits<double>(bits - (n << 52)) - 1;
  const double z = f / (f + 2), w = z * z;
  double series = 0;
  for (int term = 11; term > 0; --term) series = w * (series + 2.0 / (2 * term + 1));
  const double small = (f - z * (f - series)) + double(n) * 0x1.a39ef35793c76p-33;
  return x != x ? x : small + double(n) * 0x1.62e42feep-1;
}

// Returns tanh(x) for a float or a double. docs/attention.md lists its steps. Near zero it sums the
// Taylor series, since 1 - exp(-2x) would lose digits there.
template <class T>
REDUX_INLINE T tanh_of(T x) {
  // The coefficients of x^3, x^5 and so on: -1/3, 2/15, -17/315, ...
  constexpr double kCoefficients[] = {
      -0x1.5555555555555p-2,  0x1.1111111111111p-3,  -0x1.ba1ba1ba1ba1cp-5,  0x1.664f4882c10fap-6,
      -0x1.226e355e6c23dp-7,  0x1.d6d3d0e157de0p-9,  -0x1.7da36452b75e3p-10, 0x1.3558248036744p-11,
      -0x1.f57d7734d1664p-13, 0x1.967e18afcafadp-14, -0x1.497d8eea25259p-15, 0x1.0b132d39a6050p-16,
      -0x1.b0f72d3ee24e9p-18, 0x1.5ef2da474e5b7p-19, -0x1.1c77df95c1c0dp-20, 0x1.cd299de4ae6bbp-22};
  constexpr int kTerms = sizeof(T) == 8 ? 16 : 7;
  const T magnitude = std::fabs(x), squared = magnitude * magnitude;
  T series = T(kCoefficients[kTerms - 1]);
#ifndef __CUDACC__
#pragma GCC unroll 16
#endif
  for (int term = kTerms - 2; term >= 0; --term) series = series * squared + T(kCoefficients[term]);
  const T decay = exp_of(-2 * magnitude);
  const T near_zero = magnitude + magnitude * (squared * series);
  const T elsewhere = (1 - decay) / (1 + decay);
  return std::copysign(magnitude < T(0.5) ? near_zero : elsewhere, x);
}

}  // namespace redux
