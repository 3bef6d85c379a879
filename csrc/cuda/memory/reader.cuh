// Reading an input in 16-byte vectors. The fixed order counts from a row's start, so a misaligned
// row cannot be peeled: its vectors are made from aligned loads and a shift.
#pragma once

#include "cuda/memory/vector.cuh"

namespace redux::cuda {

REDUX_DEVICE int misalignment(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
}

REDUX_DEVICE const char* aligned_down(const char* address) {
  return reinterpret_cast<const char*>(reinterpret_cast<intptr_t>(address) & -kVectorBytes);
}

// Keeps the compiler from computing the address again for each load near it.
template <class T>
REDUX_DEVICE void pin(const T*& address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
}

REDUX_DEVICE void prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Whole, aligned vectors, by one thread. Before sm_90 it does nothing.
REDUX_DEVICE void prefetch_range(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Also brings the 256 bytes around the vector to the L2 cache.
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

// A request for bytes [from, to) after `address`. Any beyond the destination's size are ignored.
struct Request {
  const char* address;
  int to, from = 0;
};

// For the two ends of the input, where an aligned vector may reach past it.
template <class T, int kWords>
REDUX_DEVICE Words<kWords> load_elements(const Request& request) {
  using Unit = std::conditional_t<(sizeof(T) < 4), Bits<T>, uint32_t>;
  Words<kWords> words{};
#pragma unroll
  for (int at = 0; at < 4 * kWords; at += sizeof(Unit)) {
    if (at >= request.from && at < request.to) {
      words.word[at / 4] |= uint32_t(*reinterpret_cast<const Unit*>(request.address + at))
                            << (at % 4 * 8);
    }
  }
  return words;
}

class Reader {
 public:
  REDUX_DEVICE Reader(const char* input, int64_t bytes, bool evict_first)
      : begin_(input), end_(input + bytes) {
#if __CUDA_ARCH__ >= 800
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    policy_ = evict_first ? first : normal;
#endif
  }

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

  // Fills each of `results` from any address, by aligned loads and a shift. Bytes that are not
  // wanted are unspecified. All loads are issued before any is used.
  template <class T, int kWords, int kCount>
  REDUX_DEVICE void anywhere(Words<kWords> (&results)[kCount],
                             const Request (&requests)[kCount]) const {
    constexpr int kVectors = kWords / 4 + 1;
    Words<4 * kVectors> covers[kCount];
    bool near_end[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int shift = misalignment(requests[i].address);
      const char* floor = aligned_down(requests[i].address);
      near_end[i] = may_reach<kVectors>(floor, begin_) | may_reach<kVectors>(floor, end_);
      const int to =
          requests[i].to > 0 && !near_end[i] ? min(requests[i].to, 4 * kWords) + shift : 0;
      pin(floor);
#pragma unroll
      for (int at = 0; at < kVectors * kVectorBytes; at += kVectorBytes) {
        Vector vector = unspecified_vector();
        if (at < to && (requests[i].from == 0 || requests[i].from + shift < at + kVectorBytes)) {
          vector = aligned(floor + at);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) covers[i].word[at / 4 + j] = vector.word[j];
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      results[i] = shifted<T>(covers[i], misalignment(requests[i].address));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (near_end[i]) results[i] = load_elements<T, kWords>(requests[i]);
    }
  }

 private:
  // Whether `place` is in the kVectors from `floor`, or a multiple of 4 GiB from there.
  template <int kVectors>
  static REDUX_DEVICE bool may_reach(const char* floor, const char* place) {
    return uint32_t(reinterpret_cast<uintptr_t>(place)) -
               uint32_t(reinterpret_cast<uintptr_t>(floor)) <
           kVectors * kVectorBytes;
  }

  // Costs no instruction, as zeros would.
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
