// Chooses a loop's vector instructions at run time, so that one build runs on any processor.
#pragma once

#include <cstdint>

namespace redux::cpu {

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

// A core fetches faster from several places at once, if no two are in one page.
constexpr int kStreams = 4, kPageBytes = 4096;

constexpr bool suits_streams(int64_t bytes) { return bytes >= kStreams * kPageBytes; }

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

template <auto kLoop, class... Args>
auto fastest_of(void (*)(Args...)) -> void (*)(Args...) {
#if defined(__x86_64__)
  if (has_avx2()) return avx2_loop<kLoop, Args...>;
#endif
  return plain_loop<kLoop, Args...>;
}

// `kLoop` must be REDUX_INLINE, so that each variant compiles its own copy.
template <auto kLoop>
auto vectorized() {
  return fastest_of<kLoop>(static_cast<decltype(kLoop)>(nullptr));
}

// For loops that wait for arithmetic rather than for memory.
template <auto kLoop>
auto widest() -> decltype(kLoop) {
#if defined(__x86_64__)
  if (has_avx512()) return avx512_loop<kLoop>;
#endif
  return vectorized<kLoop>();
}

}  // namespace redux::cpu
