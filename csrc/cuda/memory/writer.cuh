// Rounding floats to a result's dtype, and storing them in vectors wherever they lie.
#pragma once

#include "cuda/memory/reader.cuh"

namespace redux::cuda {

template <class T, int kCount>
REDUX_DEVICE auto rounded(const float (&values)[kCount]) {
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

// To an address that is aligned to their size, or to a vector's.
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

// Stores the elements below `count`, to any address. If they are a vector, a group of `lanes` holds
// consecutive ones, and each lane stores the aligned vector that it shares with the lane before.
// Every lane of the warp must call it. `count` runs on to the end of the row.
template <class T, int kWords>
REDUX_DEVICE void store_anywhere(T* address, const Words<kWords>& words, int count, int lane,
                                 int lanes) {
  constexpr int kCount = kWords * 4 / sizeof(T);
  int from = 0, to = min(count, kCount);  // What is left to store singly.
  if constexpr (kWords == 4) {
    const char* bytes = reinterpret_cast<const char*>(address);
    const int skew = misalignment(bytes), head = (kVectorBytes - skew) / sizeof(T);
    Words<8> pair;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t before = __shfl_up_sync(~0u, words.word[i], 1);
      pair.word[i] = skew ? before : words.word[i], pair.word[4 + i] = words.word[i];
    }
    if ((lane > 0 || skew == 0) && count >= head) {
      store_aligned(const_cast<char*>(aligned_down(bytes)),
                    shifted<T>(pair, -skew & (kVectorBytes - 1)));
      from = head;
    }
    if (lane + 1 < lanes && count >= kCount + head) to = head;
  }
  if (from >= to) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i >= from && i < to) address[i] = element_of<T>(words, i);
  }
}

}  // namespace redux::cuda
