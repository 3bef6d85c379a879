// Chooses a loop's vector instructions at run time, so that one build runs on any processor.
//
// A loop is written once, as a REDUX_INLINE function, and is compiled for several instruction sets.
// `vectorized<loop>()` and `widest<loop>()` return a pointer to a copy that this processor can run.
// The first uses at most AVX2, and the second uses the widest vectors, up to AVX-512.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

// `type` is the compiler's own vector of T, on which operators work lane by lane.
template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

// A core reads memory faster if it advances through several parts of a range ("streams") at once,
// provided that no two of them are in the same page.
constexpr int kStreams = 4, kPageBytes = 4096;

// Whether a range is long enough to be read as kStreams streams.
constexpr bool suits_streams(int64_t bytes) { return bytes >= kStreams * kPageBytes; }

// Asks the processor to load these bytes into its cache. This is for addresses that the hardware
// prefetcher cannot predict.
REDUX_INLINE void prefetch(const void* first, int64_t bytes) {
  constexpr int64_t kCacheLineBytes = 64;
  for (int64_t offset = 0; offset < bytes; offset += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(first) + offset);
  }
}

// `plain_loop`, `avx2_loop` and `avx512_loop` each inline kLoop, and thereby compile it for their
// own instruction set.
template <auto kLoop, class... Args>
void plain_loop(Args... args) {
  kLoop(args...);
}

#if defined(__x86_64__)
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
  return __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq");
}

template <auto kLoop, class... Args>
__attribute__((target("avx2,fma"), flatten)) void avx2_loop(Args... args) {
  kLoop(args...);
}

template <auto kLoop, class... Args>
__attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,fma"), flatten)) void avx512_loop(
    Args... args) {
  kLoop(args...);
}
#endif

// The argument only serves to deduce the loop's parameters.
template <auto kLoop, class... Args>
auto avx2_or_plain(void (*)(Args...)) -> void (*)(Args...) {
#if defined(__x86_64__)
  if (has_avx2()) return avx2_loop<kLoop, Args...>;
#endif
  return plain_loop<kLoop, Args...>;
}

// Returns the loop with AVX2 if the processor has that. It suits memory-bound loops.
template <auto kLoop>
auto vectorized() {
  return avx2_or_plain<kLoop>(static_cast<decltype(kLoop)>(nullptr));
}

// Returns the loop with AVX-512 if the processor has that. It suits compute-bound loops.
template <auto kLoop>
auto widest() -> decltype(kLoop) {
#if defined(__x86_64__)
  if (has_avx512()) return avx512_loop<kLoop>;
#endif
  return vectorized<kLoop>();
}

}  // namespace redux::cpu
