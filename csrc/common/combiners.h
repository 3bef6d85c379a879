// The combiners, each of which says how two accumulators become one. A combiner has:
//
//   Acc         the type of an accumulator
//   identity()  the identity element of the operation
//   combine()   the operation, which is always commutative
//   kOrdered    whether rounding makes the result depend on the order of combining, so that
//               kernels must follow the one order that docs/order.md fixes
//   kIndexed    whether an accumulator carries an element's position beside its value
#pragma once

#include <cmath>

#include "common/scalars.h"

namespace redux {

template <class T>
struct Add {
  using Acc = T;
  static constexpr bool kOrdered = kIsFloat<T>, kIndexed = false;
  static REDUX_INLINE Acc identity() { return 0; }
  static REDUX_INLINE Acc combine(Acc a, Acc b) { return a + b; }
};

template <class T>
struct Multiply {
  using Acc = T;
  static constexpr bool kOrdered = kIsFloat<T>, kIndexed = false;
  static REDUX_INLINE Acc identity() { return 1; }
  static REDUX_INLINE Acc combine(Acc a, Acc b) { return a * b; }
};

template <class T>
struct Or {
  using Acc = T;
  static constexpr bool kOrdered = false, kIndexed = false;
  static REDUX_INLINE Acc identity() { return 0; }
  static REDUX_INLINE Acc combine(Acc a, Acc b) { return a | b; }
};

template <class T>
struct And {
  using Acc = T;
  static constexpr bool kOrdered = false, kIndexed = false;
  static REDUX_INLINE Acc identity() { return Acc(~Acc(0)); }
  static REDUX_INLINE Acc combine(Acc a, Acc b) { return a & b; }
};

template <class T>
struct Xor {
  using Acc = T;
  static constexpr bool kOrdered = false, kIndexed = false;
  static REDUX_INLINE Acc identity() { return 0; }
  static REDUX_INLINE Acc combine(Acc a, Acc b) { return a ^ b; }
};

// Keeps the greatest or the least Element. Any NaN wins, and +0.0 is greater than -0.0.
template <class Element, bool kGreatest>
struct Extreme {
  using Acc = Register<Element>;
  static constexpr bool kOrdered = false, kIndexed = false;

  static REDUX_INLINE Acc identity() {
    if constexpr (kIsFloat<Element>) {
      return kGreatest ? -INFINITY : INFINITY;
    } else {
      constexpr Element kHighest = Bits<Element>(-1) >> (std::is_signed_v<Element> ? 1 : 0);
      return kGreatest ? Element(~kHighest) : kHighest;
    }
  }

  static REDUX_INLINE Acc combine(Acc a, Acc b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Acc, float>) {
      float extreme;
      if constexpr (kGreatest) {
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(extreme) : "f"(a), "f"(b));
      } else {
        asm("min.NaN.f32 %0, %1, %2;" : "=f"(extreme) : "f"(a), "f"(b));
      }
      return extreme;
    }
#endif
    const Acc a_or_else_b = (kGreatest ? a > b : a < b) ? a : b;
    if constexpr (kIsFloat<Element>) {
      // Swapping the operands of the comparison picks a different one only if there is a NaN, or if
      // they are +0.0 and -0.0. The bitwise or of the two picks is then a NaN or -0.0, which suits
      // the minimum. The maximum of the two zeros needs their bitwise and, which is +0.0.
      const auto first_bits = same_bits<Bits<Acc>>(a_or_else_b);
      const auto second_bits = same_bits<Bits<Acc>>((kGreatest ? b > a : b < a) ? b : a);
      const bool has_nan = (a != a) | (b != b);
      return same_bits<Acc>(kGreatest && !has_nan ? first_bits & second_bits
                                                  : first_bits | second_bits);
    } else {
      return a_or_else_b;
    }
  }
};

// The accumulator of an argmax or argmin: a value, and its index in the row.
template <class Value>
struct Indexed {
  Value value;
  int64_t index;
};

// Keeps the first NaN with its index, or else the first of the greatest or least values.
template <class Element, bool kGreatest>
struct ArgExtreme {
  using Value = Register<Element>;
  using Acc = Indexed<Value>;
  using Values = Extreme<Element, kGreatest>;
  static constexpr bool kOrdered = false, kIndexed = true;

  static REDUX_INLINE Acc identity() { return {Values::identity(), INT64_MAX}; }

  // Whether `a` is strictly better than `b`. A NaN beats any number, and nothing beats a NaN.
  static REDUX_INLINE bool beats(Value a, Value b) {
    return !(kGreatest ? a <= b : a >= b) & (b == b);
  }

  static REDUX_INLINE Acc combine(Acc a, Acc b) {
    const bool take_b = beats(b.value, a.value) | (!beats(a.value, b.value) & (b.index < a.index));
    return {take_b ? b.value : a.value, take_b ? b.index : a.index};
  }
};

// Combines kCount values as a binary tree that pairs neighbours first, such as (a + b) + (c + d).
// kCount must be a power of two.
template <class Combiner, int kCount>
REDUX_INLINE typename Combiner::Acc combine_subtree(const typename Combiner::Acc* values) {
  static_assert((kCount & (kCount - 1)) == 0);
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    return Combiner::combine(combine_subtree<Combiner, kCount / 2>(values),
                             combine_subtree<Combiner, kCount / 2>(values + kCount / 2));
  }
}

// Does the same for a whole array.
template <class Combiner, int kCount>
REDUX_INLINE typename Combiner::Acc combine_tree(typename Combiner::Acc (&values)[kCount]) {
  return combine_subtree<Combiner, kCount>(values);
}

}  // namespace redux
