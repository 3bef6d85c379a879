// Rounds float32 results to their output dtype, and stores them with the widest instructions.
#pragma once

#include "cuda/memory/reader.cuh"

namespace redux::cuda {

// Returns kCount floats as elements of T, rounded to nearest even and packed in 32-bit words. T is
// float, Half or BFloat16, and kCount must fill whole words. From sm_80 on, one instruction
// converts a pair.
template <class T, int kCount>
REDUX_DEVICE auto rounded(const float* values) {
  Words<kCount * sizeof(T) / 4> words;
#pragma unroll
  for (int i = 0; i < kCount * int(sizeof(T)) / 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      words.word[i] = same_bits<uint32_t>(values[i]);
    } else {
      const float low = values[2 * i], high = values[2 * i + 1];
#if __CUDA_ARCH__ >= 800
      if constexpr (std::is_same_v<T, Half>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words.word[i]) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words.word[i]) : "f"(high), "f"(low));
      }
#else
      words.word[i] = uint32_t(T(high).x) << 16 | T(low).x;
#endif
    }
  }
  return words;
}

// Stores two words, or any number of whole 16-byte vectors. The address must be aligned to 8 bytes
// for the first case, and to 16 for the second.
template <int kWords>
REDUX_DEVICE void store_words(void* address, const Words<kWords>& words) {
  const uint32_t* word = words.word;
  if constexpr (kWords == 2) *static_cast<uint2*>(address) = {word[0], word[1]};
#pragma unroll
  for (int i = 0; i + 4 <= kWords; i += 4) {
    store_aligned(static_cast<uint32_t*>(address) + i,
                  {{word[i], word[i + 1], word[i + 2], word[i + 3]}});
  }
}

}  // namespace redux::cuda
