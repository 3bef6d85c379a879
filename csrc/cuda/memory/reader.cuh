// Reads an input in 16-byte vectors, from any address.
//
// The usual way to vectorize a misaligned row is to peel off its first elements. That would change
// the bits of a sum, since this package always pairs elements by their index from the row's start
// (docs/order.md). So a misaligned vector is instead put together from the aligned vectors that
// cover it, and a shift. For floats that start 4 bytes past a multiple of 16:
//
//   two aligned loads   | .. x0 x1 x2 | x3 .. .. .. |
//   shifted by 4 bytes  | x0 x1 x2 x3 |
//
// Nothing outside the input is ever read. A word is a 32-bit register (vector.cuh).
#pragma once

#include "cuda/memory/vector.cuh"

namespace redux::cuda {

// Returns how many bytes the address lies past a multiple of 16.
REDUX_DEVICE int misalignment(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
}

REDUX_DEVICE const char* aligned_down(const char* address) {
  return reinterpret_cast<const char*>(reinterpret_cast<intptr_t>(address) & -kVectorBytes);
}

// Keeps a global address in a register. Otherwise the compiler would compute it again for each load
// near it.
template <class T>
REDUX_DEVICE void keep_in_register(const T*& address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
}

// Starts to bring the cache line of an address to the L2 cache.
REDUX_DEVICE void prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts to bring a range of whole, aligned vectors to the L2 cache. A single thread should call
// it. Before sm_90 it does nothing.
REDUX_DEVICE void prefetch_range(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Loads an aligned vector, and brings the 256 bytes around it to the L2 cache.
REDUX_DEVICE Vector load_with_neighbours(const char* address) {
#if __CUDA_ARCH__ >= 800
  Vector vector;
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.word[0]), "=r"(vector.word[1]), "=r"(vector.word[2]),
                 "=r"(vector.word[3])
               : "l"(address));
  return vector;
#else
  return load_aligned(address);
#endif
}

// Asks for the bytes [begin, end) after `address`. Any beyond the destination's size are ignored,
// and nothing is read if `end` is not positive.
struct ByteRequest {
  const char* address;
  int end, begin = 0;
};

// Loads the requested bytes an element or a word at a time, and zeros for the rest. This slow path
// is for the two ends of the input, where an aligned vector may reach outside it.
template <class T, int kWords>
REDUX_DEVICE Words<kWords> load_elements(const ByteRequest& request) {
  using Unit = std::conditional_t<(sizeof(T) < 4), Bits<T>, uint32_t>;
  Words<kWords> words{};
#pragma unroll
  for (int byte = 0; byte < 4 * kWords; byte += sizeof(Unit)) {
    if (byte >= request.begin && byte < request.end) {
      words.word[byte / 4] |= uint32_t(*reinterpret_cast<const Unit*>(request.address + byte))
                              << (byte % 4 * 8);
    }
  }
  return words;
}

// Loads vectors from one input tensor. With `evict_first`, the L2 cache drops them before other
// data, so that an input that is too large for the cache does not push out the result.
class Reader {
 public:
  REDUX_DEVICE Reader(const char* input, int64_t bytes, bool evict_first)
      : begin_(input), end_(input + bytes) {
#if __CUDA_ARCH__ >= 800
    uint64_t evict_first_policy, normal_policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first_policy));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal_policy));
    policy_ = evict_first ? evict_first_policy : normal_policy;
#endif
  }

  // Loads the vector at an aligned address.
  REDUX_DEVICE Vector aligned(const char* address) const {
#if __CUDA_ARCH__ >= 800
    Vector vector;
    asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(vector.word[0]), "=r"(vector.word[1]), "=r"(vector.word[2]),
                   "=r"(vector.word[3])
                 : "l"(address), "l"(policy_));
    return vector;
#else
    return load_aligned(address);
#endif
  }

  // Fills each of `results` from its request, whose address need only be aligned for T. kWords is a
  // multiple of 4. Bytes that were not requested are unspecified. All loads are issued before any
  // is used, so that their latencies overlap.
  template <class T, int kWords, int kCount>
  REDUX_DEVICE void anywhere(Words<kWords> (&results)[kCount],
                             const ByteRequest (&requests)[kCount]) const {
    constexpr int kVectors = kWords / 4 + 1;
    Words<4 * kVectors> covering[kCount];
    bool near_boundary[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int shift = misalignment(requests[i].address);
      const char* base = aligned_down(requests[i].address);
      near_boundary[i] = may_reach<kVectors>(base, begin_) | may_reach<kVectors>(base, end_);
      // The end of the requested bytes, counted from `base`. It is 0 if no vector is to be loaded.
      const int end =
          requests[i].end > 0 && !near_boundary[i] ? min(requests[i].end, 4 * kWords) + shift : 0;
      keep_in_register(base);
#pragma unroll
      for (int byte = 0; byte < kVectors * kVectorBytes; byte += kVectorBytes) {
        Vector vector = unspecified_vector();
        if (byte < end &&
            (requests[i].begin == 0 || requests[i].begin + shift < byte + kVectorBytes)) {
          vector = aligned(base + byte);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) covering[i].word[byte / 4 + j] = vector.word[j];
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      results[i] = shifted<T>(covering[i], misalignment(requests[i].address));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (near_boundary[i]) results[i] = load_elements<T, kWords>(requests[i]);
    }
  }

 private:
  // Returns whether `boundary` lies in the kVectors vectors that start at `base`. Only the low 32
  // bits are compared, so it also returns true for a boundary that is a multiple of 4 GiB further
  // away. That only selects the slow path needlessly.
  template <int kVectors>
  static REDUX_DEVICE bool may_reach(const char* base, const char* boundary) {
    return uint32_t(reinterpret_cast<uintptr_t>(boundary)) -
               uint32_t(reinterpret_cast<uintptr_t>(base)) <
           kVectors * kVectorBytes;
  }

  // Returns whatever four registers hold. Unlike zeros, that costs no instruction.
  static REDUX_DEVICE Vector unspecified_vector() {
    Vector vector;
    asm(""
        : "=r"(vector.word[0]), "=r"(vector.word[1]), "=r"(vector.word[2]), "=r"(vector.word[3]));
    return vector;
  }

  const char* begin_;
  const char* end_;
  uint64_t policy_;
};

}  // namespace redux::cuda
