// Prints, for exp and then log over every float32 that each can get: the largest error in ulp, and
// how many results differ between the host and the GPU. With an argument, it takes every so many, on
// the host alone.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "common/elementary.h"

using namespace redux;

__host__ __device__ float apply(bool is_exp, uint32_t bits) {
  return is_exp ? exp_of(same_bits<float>(bits)) : log_of(same_bits<float>(bits));
}

__global__ void apply_each(bool is_exp, uint32_t first, float* results) {
  const uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  const float x = same_bits<float>(first + i), result = apply(is_exp, first + i);
  // The GPU has a second form of exp. If it differs, the host sees a NaN.
  const bool agrees = !is_exp || same_bits<uint32_t>(exp_below(x, 0)) == same_bits<uint32_t>(result);
  results[i] = agrees ? result : NAN;
}

int main(int count, char** arguments) {
  constexpr int kBatch = 1 << 23;
  const int step = count > 1 ? atoi(arguments[1]) : 1;
  std::vector<float> from_gpu(kBatch);
  float* results = nullptr;
  if (step == 1 && cudaMalloc(&results, 4 * kBatch)) return 1;
  for (const bool is_exp : {true, false}) {
    // From -0.0 to -inf, and from 1 to the largest float.
    const int64_t begin = is_exp ? 0x80000000 : 0x3f800000, last = is_exp ? 0xff800000 : 0x7f7fffff;
    double worst = 0;
    long differing = 0;
    for (int64_t first = begin; first <= last; first += kBatch) {
      if (results) apply_each<<<kBatch / 256, 256>>>(is_exp, first, results);
      if (results && cudaMemcpy(from_gpu.data(), results, 4 * kBatch, cudaMemcpyDefault)) return 1;
      const int size = std::min<int64_t>(kBatch, last + 1 - first);
#pragma omp parallel for reduction(max : worst) reduction(+ : differing)
      for (int i = 0; i < size; i += step) {
        const float x = same_bits<float>(uint32_t(first + i)), ours = apply(is_exp, first + i);
        differing += results && same_bits<uint32_t>(ours) != same_bits<uint32_t>(from_gpu[i]);
        const double exact = is_exp ? std::exp(double(std::max(x, -200.0f))) : std::log(double(x));
        const double error = std::ldexp(std::fabs(ours - exact), 23 - std::max(std::ilogb(exact), -126));
        worst = std::max(worst, error == error ? error : INFINITY);
      }
    }
    printf("%f %ld\n", worst, differing);
  }
}
