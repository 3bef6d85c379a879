// Reading the input in packs of 16 bytes. The tree counts from a row's start, so a pack does too,
// wherever that falls in memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/block.cuh"

namespace redux::cuda {

constexpr int kPackBytes = 16;

template <class T>
constexpr int kPerPack = kPackBytes / sizeof(T);

template <int kCount>
struct alignas(kCount >= 4 ? 16 : 4) Words {
  uint32_t word[kCount];
};
using Pack = Words<4>;

// The bytes that may be read.
struct Span {
  const char* begin;
  const char* end;
};

template <class T, int kCount>
REDUX_DEVICE T element_of(const Words<kCount>& words, int i) {
  if constexpr (sizeof(T) == 8) {
    return same_bits<T>(uint64_t(words.word[2 * i + 1]) << 32 | words.word[2 * i]);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
    return same_bits<T>(Bits<T>(words.word[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T))));
  }
}

template <class T, int kCount = 4>
REDUX_DEVICE Words<kCount> repeated(T element) {
  constexpr uint64_t kOnes = ~uint64_t(0) / Bits<T>(-1);
  const uint64_t bits = same_bits<Bits<T>>(element) * kOnes;
  Words<kCount> words;
#pragma unroll
  for (int i = 0; i < kCount; ++i) words.word[i] = uint32_t(bits >> (i % 2 * 32));
  return words;
}

// The first `bytes` of `head` (any number, negative too), and the rest of `tail`.
template <int kCount>
REDUX_DEVICE Words<kCount> splice(Words<kCount> head, const Words<kCount>& tail, int bytes) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t mask = __funnelshift_lc(~0u, 0, max(8 * bytes - 32 * i, 0));
    head.word[i] = (head.word[i] & mask) | (tail.word[i] & ~mask);
  }
  return head;
}

template <class R, int kCount>
REDUX_DEVICE typename R::Acc reduce_words(const Words<kCount>& words, int64_t first) {
  using Element = typename R::Element;
  Element elements[kCount * 4 / sizeof(Element)];
#pragma unroll
  for (int i = 0; i < kCount * 4 / int(sizeof(Element)); ++i) {
    elements[i] = element_of<Element>(words, i);
  }
  return R::reduce(elements, first);
}

// Left to copy a Pack itself, the compiler would load or store it in narrower parts.
REDUX_DEVICE Pack load_aligned(const char* address) {
  const uint4 words = *reinterpret_cast<const uint4*>(address);
  return {{words.x, words.y, words.z, words.w}};
}

REDUX_DEVICE void store_aligned(void* address, const Pack& pack) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(pack.word[0]),
               "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]));
}

// The values fill one or more packs.
template <class T, int kCount>
REDUX_DEVICE void store_packs(T* address, const T (&values)[kCount]) {
#pragma unroll
  for (int first = 0; first < kCount; first += kPerPack<T>) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kPerPack<T>; ++i) {
      const uint64_t bits = same_bits<Bits<T>>(values[first + i]);
      pack.word[i * sizeof(T) / 4] |= uint32_t(bits) << (i * sizeof(T) % 4 * 8);
      if constexpr (sizeof(T) == 8) pack.word[2 * i + 1] = bits >> 32;
    }
    store_aligned(address + first, pack);
  }
}

REDUX_DEVICE int misalignment(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % kPackBytes;
}

// The 16 bytes from byte `shift` of the 32 in `low` and `high`.
template <class T>
REDUX_DEVICE Pack shifted(const Pack& low, const Pack& high, int shift) {
  uint32_t word[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) word[i] = i < 4 ? low.word[i % 4] : high.word[i % 4];
#pragma unroll
  for (int i = 0; i < 6; ++i) word[i] = shift & 8 ? word[i + 2] : word[i];
  if constexpr (sizeof(T) < 8) {
#pragma unroll
    for (int i = 0; i < 5; ++i) word[i] = shift & 4 ? word[i + 1] : word[i];
  }
  Pack pack;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pack.word[i] = sizeof(T) < 4 ? __funnelshift_r(word[i], word[i + 1], 8 * shift) : word[i];
  }
  return pack;
}

// For the two ends of the input, where an aligned load would reach past it.
static __device__ __noinline__ Pack load_bytewise(const char* address, Span span) {
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (const char* at = address + kPackBytes - 1; at >= address; --at) {
    high = high << 8 | low >> 56;
    low = low << 8 | (at >= span.begin && at < span.end ? uint8_t(*at) : 0);
  }
  return {{uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)}};
}

enum class Access {
  kAligned,
  kShifted,      // Any addresses.
  kShiftedAlike  // Ascending addresses that are a multiple of 16 apart.
};

// Loads at least the first `bytes[i]` of each pack; the others are left unspecified. All loads are
// issued before any is used.
template <class T, Access kAccess, int kCount>
REDUX_DEVICE void load_packs(Pack (&packs)[kCount], const char* const (&addresses)[kCount],
                             const int (&bytes)[kCount], Span span) {
  if constexpr (kAccess == Access::kAligned) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (bytes[i] > 0) packs[i] = load_aligned(addresses[i]);
    }
  } else {
    constexpr bool kAlike = kAccess == Access::kShiftedAlike;
    bool near_end = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool early = (!kAlike || i == 0) && addresses[i] < span.begin + kPackBytes;
      const bool late = (!kAlike || i == kCount - 1) && addresses[i] > span.end - 2 * kPackBytes;
      near_end |= (kAlike | (bytes[i] > 0)) & (early | late);
    }
    if (near_end) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (bytes[i] > 0) packs[i] = load_bytewise(addresses[i], span);
      }
      return;
    }
    Pack low[kCount] = {}, high[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int shift = misalignment(addresses[kAlike ? 0 : i]);
      if (bytes[i] > 0) low[i] = load_aligned(addresses[i] - shift);
      const bool straddles = shift + min(bytes[i], kPackBytes) > kPackBytes;
      if (straddles) high[i] = load_aligned(addresses[i] - shift + kPackBytes);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      packs[i] = shifted<T>(low[i], high[i], misalignment(addresses[kAlike ? 0 : i]));
    }
  }
}

// With the whole block, copies the aligned packs that cover `bytes` from `address` to shared
// memory: pack i to `place(i)`.
template <class Place>
REDUX_DEVICE void stage(const char* address, int bytes, Span span, int thread, int threads,
                        Place place) {
  const char* floor = address - misalignment(address);
  const int packs = ceil_div(bytes + misalignment(address), kPackBytes);
  const bool near_end = floor < span.begin || floor + packs * kPackBytes > span.end;
#pragma unroll 1
  for (int i = thread; i < packs; i += threads) {
    const char* source = floor + i * kPackBytes;
    if (near_end && (source < span.begin || source + kPackBytes > span.end)) {
      *place(i) = load_bytewise(source, span);
    } else {
      __pipeline_memcpy_async(place(i), source, kPackBytes);
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace redux::cuda
