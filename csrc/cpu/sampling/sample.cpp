// Draws one index from each row of logits, by the Gumbel-max trick. docs/sampling.md has the
// formulas. The rows are divided among the threads. A row is taken a tile at a time, so that the
// generator and the noise are each one simple loop, which the compiler vectorizes.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/sampling/params.h"

namespace redux::cpu {
namespace {

constexpr int kWords = 4;  // One call of the generator gives this many words.
constexpr int kTile = 512;
constexpr int kCostOfALogit = 16;  // In the units of `parallel_for`.

// Writes the words of Philox4x32-10 for `count` logits, the first of which has the index `first`.
// The count is rounded up to a multiple of kWords.
REDUX_INLINE void random_words(uint64_t seed, uint64_t position, uint32_t first, int count,
                               uint32_t* __restrict words) {
  for (int group = 0; group < (count + kWords - 1) / kWords; ++group) {
    uint32_t c0 = first / kWords + group, c1 = 0, c2 = position, c3 = position >> 32;
    uint32_t key_low = seed, key_high = seed >> 32;
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
      const uint64_t product0 = uint64_t(c0) * 0xD2511F53, product2 = uint64_t(c2) * 0xCD9E8D57;
      c0 = uint32_t(product2 >> 32) ^ c1 ^ key_low;
      c1 = product2;
      c2 = uint32_t(product0 >> 32) ^ c3 ^ key_high;
      c3 = product0;
      key_low += 0x9E3779B9;
      key_high += 0xBB67AE85;
    }
    uint32_t* const own = words + group * kWords;
    own[0] = c0, own[1] = c1, own[2] = c2, own[3] = c3;
  }
}

// Returns log(x), for x = 2^n * (1 + f). Where n is 0, f is `x_minus_one`, which may be more
// precise. The choice is made on integers, since a branch would keep the loop from vectorizing.
REDUX_INLINE float log_for_noise(float x, float x_minus_one) {
  constexpr float kCoefficients[] = {0.15984096f, -0.17132387f, 0.19929057f, -0.24982451f,
                                     0.33334112f, -0.5000009f,  1.0f};
  const int32_t bits = same_bits<int32_t>(x), n = (bits - 0x3f3504f3) >> 23;
  const int32_t reduced = same_bits<int32_t>(same_bits<float>(bits - n * (1 << 23)) - 1.0f);
  const int32_t is_reduced = -int32_t(n != 0);
  const float f =
      same_bits<float>((reduced & is_reduced) | (same_bits<int32_t>(x_minus_one) & ~is_reduced));
  float polynomial = -0.10188586f;
#pragma GCC unroll 7
  for (const float coefficient : kCoefficients) polynomial = fmaf(f, polynomial, coefficient);
  return fmaf(f, polynomial, float(n) * 0.6931472f);
}

// Adds the noise to one tile of logits, in place.
REDUX_INLINE void add_noise(float* __restrict scores, int count, uint32_t first, uint64_t seed,
                            uint64_t position, float temperature) {
  constexpr int32_t kLargestUniform = 0x3f7fffff;  // The bits of 1 - 2^-24.
  uint32_t words[kTile];
  random_words(seed, position, first, count, words);
  for (int i = 0; i < count; ++i) {
    const int32_t bits = same_bits<int32_t>((float(words[i]) + 0.5f) * 0x1p-32f);
    const float uniform = same_bits<float>(std::min(bits, kLargestUniform));
    const float exponential = -log_for_noise(1.0f - uniform, -uniform);
    scores[i] -= log_for_noise(exponential, exponential - 1.0f) * temperature;
  }
}

// Returns the index of the row's best score, or -1 if that score is not finite.
int64_t draw(const SampleParams& params, const char* logits, uint64_t seed, uint64_t position) {
  static const auto add_noise_to_tile = widest<add_noise>();
  float scores[kTile], best = -INFINITY;
  int64_t best_index = -1;
  for (int64_t first = 0; first < params.width; first += kTile) {
    const int count = std::min<int64_t>(kTile, params.width - first);
    load_floats(logits + first * size_of(params.element), params.element, count, scores);
    add_noise_to_tile(scores, count, first, seed, position, params.temperature);
    for (int i = 0; i < count; ++i) {
      if (scores[i] <= best) continue;
      if (!std::isfinite(scores[i])) return -1;
      best = scores[i];
      best_index = first + i;
    }
  }
  return best_index;
}

// The buffers are the logits, the seeds, the positions and the contiguous result.
const char* run_sample(const SampleParams& params, void* const* buffers, void* /*stream*/) {
  const auto* const logits = static_cast<const char*>(buffers[0]);
  const auto* const seeds = static_cast<const uint64_t*>(buffers[1]);
  const auto* const positions = static_cast<const uint64_t*>(buffers[2]);
  auto* const out = static_cast<int64_t*>(buffers[3]);
  std::atomic<bool> has_bad_row = false;
  const auto work = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      out[row] = draw(params, logits + row * params.row_stride * size_of(params.element),
                      seeds[row * params.seed_stride], positions[row * params.position_stride]);
      if (out[row] < 0) has_bad_row = true;
    }
  };
  const char* const error = parallel_for(params.rows, params.width * kCostOfALogit, work);
  return has_bad_row ? "redux::sample: a row of logits holds NaN or +inf, or only -inf" : error;
}

const RegisterLauncher launcher("sample", unpacking<SampleParams, run_sample>);

}  // namespace
}  // namespace redux::cpu
