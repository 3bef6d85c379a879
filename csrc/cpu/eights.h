// The lowest three levels of the tree over contiguous elements, in 32-byte vectors. Compilers do
// not find these shuffles by themselves, and most of a row's additions are here.
#pragma once

#include "common/reducers.h"

namespace redux::cpu {

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(32)));
};

// A combiner that is one plain operator works on whole vectors too.
template <class Combiner>
struct Lanewise {
  static constexpr bool kExists = false;
};

#if defined(__clang__) || __GNUC__ >= 12
template <template <class> class Operator, class T>
struct Lanewise<Operator<T>> {
  static constexpr bool kExists = sizeof(T) >= 4;
  using Vector = typename VectorOf<T>::type;

  // Combines neighbours among the lanes of `a` and then `b`. Only the last shuffle crosses halves.
  static REDUX_INLINE Vector pairs(const Vector& a, const Vector& b) {
    using Quarters = VectorOf<uint64_t>::type;
    Vector left, right;
    if constexpr (sizeof(T) == 4) {
      left = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14);
      right = __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
    } else {
      left = __builtin_shufflevector(a, b, 0, 4, 2, 6);
      right = __builtin_shufflevector(a, b, 1, 5, 3, 7);
    }
    const Quarters mixed = Quarters(Operator<Vector>::combine(left, right));
    return Vector(__builtin_shufflevector(mixed, mixed, 0, 2, 1, 3));
  }
};
#endif

template <class Vectors, int kCount, class Acc>
REDUX_INLINE auto subtrees_in_lanes(const Acc* accs) {
  if constexpr (kCount == 1) {
    typename Vectors::Vector vector;
    std::memcpy(&vector, accs, sizeof(vector));
    return vector;
  } else {
    const Acc* second_half = accs + kCount / 2 * 32 / sizeof(Acc);
    return Vectors::pairs(subtrees_in_lanes<Vectors, kCount / 2>(accs),
                          subtrees_in_lanes<Vectors, kCount / 2>(second_half));
  }
}

template <class R>
REDUX_INLINE void lift_eights(const char* first, int64_t count, char* accs) {
  constexpr int kAccBytes = sizeof(typename R::Acc), kPrefetchBytes = 2048;
  const auto* elements = reinterpret_cast<const typename R::Element*>(first);
  for (int64_t i = 0; i < count; i += 32 / kAccBytes) {
    const char* ahead = reinterpret_cast<const char*>(elements + 8 * i) + kPrefetchBytes;
#pragma GCC unroll 4
    for (size_t at = 0; at < 256 / kAccBytes * sizeof(*elements); at += 64) {
      __builtin_prefetch(ahead + at);
    }
    typename R::Acc lifted[256 / kAccBytes];
    for (int j = 0; j < 256 / kAccBytes; ++j) lifted[j] = R::lift(elements[8 * i + j], 0);
    const auto totals = subtrees_in_lanes<Lanewise<typename R::Operation>, 8>(lifted);
    std::memcpy(accs + i * kAccBytes, &totals, sizeof(totals));
  }
}

}  // namespace redux::cpu
