// Chooses a loop's vector instructions at run time, so that one build runs on any processor.
//
// A loop is written once, as a REDUX_INLINE function. `vectorized<loop>()` and `widest<loop>()`
// return a pointer to the copy of it that has been compiled for this processor.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

// `type` is the compiler's own vector of T, on which operators work lane by lane.
template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

// A core reads memory faster as several streams at once, provided that no two are in one page.
constexpr int kStreams = 4, kPageBytes = 4096;

// Whether a range is long enough to be read as kStreams streams.
constexpr bool suits_streams(int64_t bytes) { return bytes >= kStreams * kPageBytes; }

// Asks the processor to load these bytes into its cache, where it could not guess their address.
REDUX_INLINE void prefetch(const void* first, int64_t bytes) {
  constexpr int64_t kCacheLineBytes = 64;
  for (int64_t offset = 0; offset < bytes; offset += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(first) + offset);
  }
}

// This and the two like it below inline kLoop, and so compile it for their own instructions.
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

// Returns the loop with AVX2 if the processor has that. It suits loops that wait for memory.
template <auto kLoop>
auto vectorized() {
  return avx2_or_plain<kLoop>(static_cast<decltype(kLoop)>(nullptr));
}

// Returns the loop with AVX-512 if the processor has that. It suits loops that wait for arithmetic.
template <auto kLoop>
auto widest() -> decltype(kLoop) {
#if defined(__x86_64__)
  if (has_avx512()) return avx512_loop<kLoop>;
#endif
  return vectorized<kLoop>();
}

}  // namespace redux::cpu
