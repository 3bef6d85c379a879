// Elements packed into 32-bit registers, which are called words here. Four words make a vector: 16
// bytes, the widest load or store. Narrow elements stay packed for as long as they can, which saves
// registers and lets one instruction move several.
#pragma once

#include "cuda/kernel.cuh"

namespace redux::cuda {

constexpr int kVectorBytes = 16;

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

template <int kCount>
struct alignas(kCount >= 4 ? 16 : 4) Words {
  uint32_t word[kCount];
};
using Vector = Words<4>;

// Returns element `i` of the words, read as an array of T.
template <class T, int kCount>
REDUX_DEVICE T element_of(const Words<kCount>& words, int i) {
  if constexpr (sizeof(T) == 8) {
    return same_bits<T>(uint64_t(words.word[2 * i + 1]) << 32 | words.word[2 * i]);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
    return same_bits<T>(Bits<T>(words.word[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T))));
  }
}

// Returns element `i` as the type that arithmetic is done in, such as float for a half. That is
// exact, and takes one instruction for a bfloat16.
template <class T, int kCount>
REDUX_DEVICE Register<T> widened(const Words<kCount>& words, int i) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return same_bits<float>(i % 2 ? words.word[i / 2] & 0xffff0000 : words.word[i / 2] << 16);
  } else {
    return element_of<T>(words, i);
  }
}

// Returns words that are filled with copies of one element.
template <class T, int kCount = 4>
REDUX_DEVICE Words<kCount> repeated(T element) {
  // A 1 in the lowest bit of each element, such as 0x0001000100010001 for two-byte elements.
  constexpr uint64_t kOnes = ~uint64_t(0) / Bits<T>(-1);
  const uint64_t bits = same_bits<Bits<T>>(element) * kOnes;
  Words<kCount> words;
#pragma unroll
  for (int i = 0; i < kCount; ++i) words.word[i] = uint32_t(bits >> (i % 2 * 32));
  return words;
}

// Returns the first `bytes` of `head`, followed by the rest of `tail`. `bytes` may be any number,
// and is in effect clamped to the size of the words.
template <int kCount>
REDUX_DEVICE Words<kCount> splice(Words<kCount> head, const Words<kCount>& tail, int bytes) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t mask = __funnelshift_lc(~0u, 0, max(8 * bytes - 32 * i, 0));
    head.word[i] = (head.word[i] & mask) | (tail.word[i] & ~mask);
  }
  return head;
}

// Returns the words that start at byte `shift` of `words`, one vector fewer in all. `shift` is
// under 16 and a multiple of T's size. Registers cannot be indexed by a variable, so it shifts in
// stages: a shift of 14 moves by two words, then by one word, and then by two bytes.
template <class T, int kCount>
REDUX_DEVICE Words<kCount - 4> shifted(Words<kCount> words, int shift) {
  uint32_t (&word)[kCount] = words.word;
#pragma unroll
  for (int i = 0; i < kCount - 2; ++i) word[i] = shift & 8 ? word[i + 2] : word[i];
  if constexpr (sizeof(T) < 8) {
#pragma unroll
    for (int i = 0; i < kCount - 3; ++i) word[i] = shift & 4 ? word[i + 1] : word[i];
  }
  Words<kCount - 4> result;
#pragma unroll
  for (int i = 0; i < kCount - 4; ++i) {
    result.word[i] = sizeof(T) < 4 ? __funnelshift_r(word[i], word[i + 1], 8 * shift) : word[i];
  }
  return result;
}

// Loads a vector with one instruction. The compiler would split a plain copy of a Vector into
// narrower loads and stores.
REDUX_DEVICE Vector load_aligned(const char* address) {
  const uint4 words = *reinterpret_cast<const uint4*>(address);
  return {{words.x, words.y, words.z, words.w}};
}

// Stores a vector to global memory with one instruction.
REDUX_DEVICE void store_aligned(void* address, const Vector& vector) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(vector.word[0]),
               "r"(vector.word[1]), "r"(vector.word[2]), "r"(vector.word[3]));
}

// Packs values that fill one or more whole vectors, and stores them to an aligned address.
template <class T, int kCount>
REDUX_DEVICE void store_vectors(T* address, const T (&values)[kCount]) {
#pragma unroll
  for (int first = 0; first < kCount; first += kPerVector<T>) {
    Vector vector{};
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) {
      const uint64_t bits = same_bits<Bits<T>>(values[first + i]);
      vector.word[i * sizeof(T) / 4] |= uint32_t(bits) << (i * sizeof(T) % 4 * 8);
      if constexpr (sizeof(T) == 8) vector.word[2 * i + 1] = bits >> 32;
    }
    store_aligned(address + first, vector);
  }
}

}  // namespace redux::cuda
