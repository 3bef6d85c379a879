// The reducers that are compiled, and the recipe that names each.
#pragma once

#include "common/reducers.h"

namespace redux {

// Each function returns `visit(Tag<Reducer>{})`, or a value-initialized result for no match.
template <class Visit>
using Visited = std::invoke_result_t<Visit, Tag<Reducer<float, Lift::kSame, Add<float>, float>>>;

template <class E, class Acc, class Result, class Visit>
Visited<Visit> visit_ordered(const Recipe& recipe, Visit visit) {
  if (recipe.combine == Combine::kMultiply) {
    return visit(Tag<Reducer<E, Lift::kSame, Multiply<Acc>, Result>>{});
  }
  switch (recipe.lift) {
    case Lift::kSame:
      return visit(Tag<Reducer<E, Lift::kSame, Add<Acc>, Result>>{});
    case Lift::kDropNan:
      return visit(Tag<Reducer<E, Lift::kDropNan, Add<Acc>, Result>>{});
    case Lift::kAbs:
      return visit(Tag<Reducer<E, Lift::kAbs, Add<Acc>, Result>>{});
    case Lift::kSquare:
      return visit(Tag<Reducer<E, Lift::kSquare, Add<Acc>, Result>>{});
    case Lift::kNonzero:
      break;
  }
  return {};
}

template <class E, class Visit>
Visited<Visit> visit_arithmetic(const Recipe& recipe, Visit visit) {
  if constexpr (kIsFloat<E>) {
    if (recipe.result == Scalar::kF64) return visit_ordered<E, double, double>(recipe, visit);
    return visit_ordered<E, Register<E>, E>(recipe, visit);
  } else {
    if (recipe.combine == Combine::kMultiply) {
      return visit(Tag<Reducer<E, Lift::kSame, Multiply<uint64_t>, int64_t>>{});
    }
    if (recipe.lift == Lift::kSame) {
      return visit(Tag<Reducer<E, Lift::kSame, Add<uint64_t>, int64_t>>{});
    }
    if constexpr (std::is_same_v<E, uint8_t>) {
      return visit(Tag<Reducer<E, Lift::kNonzero, Add<uint64_t>, int64_t>>{});
    }
    return {};
  }
}

// Python names int8 as uint8 here, since only the width matters.
template <class E, template <class> class Combiner, class Visit>
Visited<Visit> visit_bitwise(const Recipe& recipe, Visit visit) {
  if constexpr (!std::is_same_v<E, int8_t>) {
    // Only bool has a parity.
    if constexpr (std::is_same_v<E, uint8_t> || !std::is_same_v<Combiner<int>, Xor<int>>) {
      if (recipe.lift == Lift::kNonzero) {
        return visit(Tag<Reducer<E, Lift::kNonzero, Combiner<Register<int8_t>>, uint8_t>>{});
      }
    }
    if constexpr (!kIsFloat<E>) {
      return visit(Tag<Reducer<E, Lift::kSame, Combiner<Register<E>>, E>>{});
    }
  }
  return {};
}

template <class E, class Visit>
Visited<Visit> visit_reducer(const Recipe& recipe, Visit visit) {
  switch (recipe.combine) {
    case Combine::kAdd:
    case Combine::kMultiply:
      return visit_arithmetic<E>(recipe, visit);
    case Combine::kMax:
      if constexpr (kIsFloat<E>) {
        if (recipe.lift == Lift::kAbs) {
          return visit(Tag<Reducer<E, Lift::kAbs, Extreme<E, true>, E>>{});
        }
      }
      return visit(Tag<Reducer<E, Lift::kSame, Extreme<E, true>, E>>{});
    case Combine::kMin:
      return visit(Tag<Reducer<E, Lift::kSame, Extreme<E, false>, E>>{});
    case Combine::kOr:
      return visit_bitwise<E, Or>(recipe, visit);
    case Combine::kAnd:
      return visit_bitwise<E, And>(recipe, visit);
    case Combine::kXor:
      return visit_bitwise<E, Xor>(recipe, visit);
    case Combine::kArgmax:
      return visit(Tag<Reducer<E, Lift::kSame, ArgExtreme<E, true>, int64_t>>{});
    case Combine::kArgmin:
      return visit(Tag<Reducer<E, Lift::kSame, ArgExtreme<E, false>, int64_t>>{});
  }
  return {};
}

}  // namespace redux
