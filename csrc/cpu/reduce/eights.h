// Reduces each group of eight contiguous values to one total, in 32-byte vectors. A sum's total is
// ((x0 + x1) + (x2 + x3)) + ((x4 + x5) + (x6 + x7)), which is the lowest three levels of the binary
// tree that docs/order.md prescribes. Most of a row's additions are in these levels, and compilers
// do not find the shuffles by themselves.
//
// This file implements `lift_eights` and `combine_eights` of loops.h. To "lift" an element is to
// convert it to an accumulator, for example by widening or squaring it.
#pragma once

#include "common/reducers.h"
#include "cpu/halves.h"
#include "cpu/vectorize.h"

namespace redux::cpu {

// The tree's steps on whole vectors. They exist for a combiner that is one plain operator, such as
// Add<T>, on a T of at least 4 bytes, and only where the compiler has __builtin_shufflevector.
template <class Combiner>
struct Lanewise {
  static constexpr bool kExists = false;
};

#if defined(__clang__) || __GNUC__ >= 12
template <template <class> class Operator, class T>
struct Lanewise<Operator<T>> {
  static constexpr bool kExists = sizeof(T) >= 4;
  using Vector = typename VectorOf<T, 32>::type;
  using Quarters = VectorOf<uint64_t, 32>::type;  // The same bytes, for moving 8 at a time.

  // Combines neighbours within each 16-byte half: first those of `a`, then those of `b`. For a sum
  // of 4-byte values, it returns
  //
  //   a0+a1  a2+a3  b0+b1  b2+b3 | a4+a5  a6+a7  b4+b5  b6+b7
  static REDUX_INLINE Vector pairs_in_halves(const Vector& a, const Vector& b) {
    if constexpr (sizeof(T) == 4) {
      return Operator<Vector>::combine(__builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14),
                                       __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15));
    } else {
      return Operator<Vector>::combine(__builtin_shufflevector(a, b, 0, 4, 2, 6),
                                       __builtin_shufflevector(a, b, 1, 5, 3, 7));
    }
  }

  // Returns (a.low + a.high | b.high + b.low), where + stands for the combiner and works
  // elementwise on 16-byte halves. Shuffles across the halves are slow. Taking the halves of `b` in
  // reverse order leaves only one such shuffle, and changes nothing since every combiner is
  // commutative.
  static REDUX_INLINE Vector combine_halves(const Vector& a, const Vector& b) {
    const Quarters first = Quarters(a), second = Quarters(b);
    return Operator<Vector>::combine(Vector(__builtin_shufflevector(first, second, 0, 1, 6, 7)),
                                     Vector(__builtin_shufflevector(first, second, 2, 3, 4, 5)));
  }

  // Returns `pairs_in_halves` of the vectors number `vector` and `vector + 1` in the array.
  static REDUX_INLINE Vector pairs_at(const T* values, int vector) {
    Vector first, second;
    std::memcpy(&first, values + vector * 32 / sizeof(T), 32);
    std::memcpy(&second, values + (vector + 1) * 32 / sizeof(T), 32);
    return pairs_in_halves(first, second);
  }

  // Returns the totals of eight groups of four values. T must be 4 bytes wide.
  static REDUX_INLINE Vector fours(const T* values) {
    const Vector mixed = pairs_in_halves(pairs_at(values, 0), pairs_at(values, 2));
    return __builtin_shufflevector(mixed, mixed, 0, 4, 1, 5, 2, 6, 3, 7);
  }

  // Returns the totals of as many groups of eight values as fill a vector: eight groups of a 4-byte
  // T, or four groups of an 8-byte T. With a 4-byte T, `pairs_in_halves(a, b)` has the totals of
  // the first four values of groups 0 to 3 in its low half, and of their last four in its high
  // half.
  static REDUX_INLINE Vector eights(const T* values) {
    const Vector a = pairs_at(values, 0), b = pairs_at(values, 2);
    const Vector c = pairs_at(values, 4), d = pairs_at(values, 6);
    if constexpr (sizeof(T) == 4) {
      return combine_halves(pairs_in_halves(a, b), pairs_in_halves(c, d));
    } else {
      const Quarters mixed = Quarters(pairs_in_halves(combine_halves(a, b), combine_halves(c, d)));
      return Vector(__builtin_shufflevector(mixed, mixed, 0, 2, 1, 3));
    }
  }
};
#endif

// Calls `visit(i)` for each multiple of kStep below `count`, in no particular order. That call
// should read kStep groups of eight, from `elements + 8 * i` on. A long range is cut into kStreams
// parts that are read in turn, which is faster (vectorize.h). A shorter range is prefetched half a
// page ahead. `count` must be a multiple of kStep.
template <int kStep, class Element, class Visit>
REDUX_INLINE void visit_groups(const Element* elements, int64_t count, Visit visit) {
  constexpr int kGroupBytes = 8 * sizeof(Element);
  const bool has_streams = count % (kStreams * kStep) == 0 && suits_streams(count * kGroupBytes);
  const int64_t per_stream = has_streams ? count / kStreams : count;
  for (int64_t first = 0; first < per_stream; first += kStep) {
    const char* const ahead = reinterpret_cast<const char*>(elements + 8 * first) + kPageBytes / 2;
    if (!has_streams) prefetch(ahead, kStep * kGroupBytes);
    for (int64_t i = first; i < count; i += per_stream) visit(i);
  }
}

template <class Combiner>
REDUX_INLINE void combine_eights(const char* from, int64_t count, char* to) {
  using Acc = typename Combiner::Acc;
  for (int64_t i = 0; i < count; i += 32 / sizeof(Acc)) {
    const auto totals = Lanewise<Combiner>::eights(reinterpret_cast<const Acc*>(from) + 8 * i);
    std::memcpy(to + i * sizeof(Acc), &totals, sizeof(totals));
  }
}

// Lifts and reduces groups of eight elements, and returns one vector of their totals.
template <class Reducer>
REDUX_INLINE auto lifted_eights(const typename Reducer::Element* elements) {
  using Acc = typename Reducer::Acc;
  using Lanes = Lanewise<typename Reducer::Operation>;
  if constexpr (Reducer::kLift == Lift::kSame && sizeof(*elements) == sizeof(Acc)) {
    // These elements are already accumulators. The general case below would copy them in 16-byte
    // moves, which stall the wider loads that follow.
    return Lanes::eights(reinterpret_cast<const Acc*>(elements));
  } else if constexpr (std::is_same_v<typename Reducer::Element, BFloat16> && sizeof(Acc) == 4) {
    // A bfloat16 is the upper half of a float. So a shift and a mask widen the two neighbours in a
    // 32-bit word, and they can be combined with no shuffle.
    Acc pairs[32];
    for (int i = 0; i < 32; ++i) {
      uint32_t word;
      std::memcpy(&word, elements + 2 * i, sizeof(word));
      pairs[i] = Reducer::combine(Reducer::lift(same_bits<float>(word << 16), /*index=*/0),
                                  Reducer::lift(same_bits<float>(word & 0xffff0000), /*index=*/0));
    }
    return Lanes::fours(pairs);
  } else {
    Acc lifted[256 / sizeof(Acc)];
    for (size_t i = 0; i < 256 / sizeof(Acc); ++i)
      lifted[i] = Reducer::lift(elements[i], /*index=*/0);
    return Lanes::eights(lifted);
  }
}

template <class Reducer>
REDUX_INLINE void lift_eights(const char* first, int64_t count, char* accs) {
  const auto* elements = reinterpret_cast<const typename Reducer::Element*>(first);
  visit_groups<32 / sizeof(typename Reducer::Acc)>(elements, count, [&](int64_t i) {
    const auto totals = lifted_eights<Reducer>(elements + 8 * i);
    std::memcpy(accs + i * sizeof(typename Reducer::Acc), &totals, sizeof(totals));
  });
}

#ifdef REDUX_F16C
// The same as lift_eights, for float16 elements and float32 accumulators.
template <class Reducer>
REDUX_F16C void lift_eights_of_halves(const char* first, int64_t count, char* accs) {
  const auto* elements = reinterpret_cast<const Half*>(first);
  visit_groups<8>(elements, count, [&](int64_t i) REDUX_F16C {
    float lifted[64];
#pragma GCC unroll 8
    for (int j = 0; j < 64; j += 8) _mm256_storeu_ps(lifted + j, widen_eight(elements + 8 * i + j));
    for (float& value : lifted) value = Reducer::lift(value, /*index=*/0);
    const auto totals = Lanewise<typename Reducer::Operation>::eights(lifted);
    std::memcpy(accs + i * sizeof(float), &totals, sizeof(totals));
  });
}
#endif

}  // namespace redux::cpu
