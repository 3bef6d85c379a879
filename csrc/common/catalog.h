// Turns a Recipe (recipe.h), which describes a reduction at run time, into the Reducer type
// (reducers.h) that implements it. So this file is also the list of all the reducers that are
// compiled. The arguments of a Reducer are the element type, the lift (what is done to each element
// first, such as squaring it), the operation that combines accumulators, and the result type.
//
// `visit_reducer` is the entry point. Each function returns `visit(Tag<the reducer>{})`, or a
// value-initialized result, such as a null pointer, if no reducer matches the recipe.
#pragma once

#include "common/reducers.h"

namespace redux {

// What `visit` returns, which must be the same type for every reducer.
template <class Visit>
using Visited = std::invoke_result_t<Visit, Tag<Reducer<float, Lift::kSame, Add<float>, float>>>;

// Visits a sum or a product of floats. These are called ordered, since their bits depend on the
// order of the operations.
template <class Element, class Acc, class Result, class Visit>
Visited<Visit> visit_ordered(const Recipe& recipe, Visit visit) {
  if (recipe.combine == Combine::kMultiply) {
    return visit(Tag<Reducer<Element, Lift::kSame, Multiply<Acc>, Result>>{});
  }
  switch (recipe.lift) {
    case Lift::kSame:
      return visit(Tag<Reducer<Element, Lift::kSame, Add<Acc>, Result>>{});
    case Lift::kDropNan:
      return visit(Tag<Reducer<Element, Lift::kDropNan, Add<Acc>, Result>>{});
    case Lift::kAbs:
      return visit(Tag<Reducer<Element, Lift::kAbs, Add<Acc>, Result>>{});
    case Lift::kSquare:
      return visit(Tag<Reducer<Element, Lift::kSquare, Add<Acc>, Result>>{});
    case Lift::kNonzero:
      break;
  }
  return {};
}

// Visits any sum or product. Integers accumulate in uint64_t, whose overflow is defined.
template <class Element, class Visit>
Visited<Visit> visit_arithmetic(const Recipe& recipe, Visit visit) {
  if constexpr (kIsFloat<Element>) {
    if (recipe.result == Scalar::kF64) return visit_ordered<Element, double, double>(recipe, visit);
    return visit_ordered<Element, Register<Element>, Element>(recipe, visit);
  } else {
    if (recipe.combine == Combine::kMultiply) {
      return visit(Tag<Reducer<Element, Lift::kSame, Multiply<uint64_t>, int64_t>>{});
    }
    if (recipe.lift == Lift::kSame) {
      return visit(Tag<Reducer<Element, Lift::kSame, Add<uint64_t>, int64_t>>{});
    }
    if constexpr (std::is_same_v<Element, uint8_t>) {  // This counts the true values of a bool.
      return visit(Tag<Reducer<Element, Lift::kNonzero, Add<uint64_t>, int64_t>>{});
    }
    return {};
  }
}

// Visits an or, an and or an xor, of bits or of truth values. None is compiled for int8. The sign
// does not matter to these operations, so Python asks for uint8 instead.
template <class Element, template <class> class Combiner, class Visit>
Visited<Visit> visit_bitwise(const Recipe& recipe, Visit visit) {
  if constexpr (!std::is_same_v<Element, int8_t>) {
    // An xor of truth values exists only for bool.
    if constexpr (std::is_same_v<Element, uint8_t> || !std::is_same_v<Combiner<int>, Xor<int>>) {
      if (recipe.lift == Lift::kNonzero) {
        return visit(Tag<Reducer<Element, Lift::kNonzero, Combiner<Register<int8_t>>, uint8_t>>{});
      }
    }
    if constexpr (!kIsFloat<Element>) {
      return visit(Tag<Reducer<Element, Lift::kSame, Combiner<Register<Element>>, Element>>{});
    }
  }
  return {};
}

// Visits the reducer for a recipe whose elements have the type Element.
template <class Element, class Visit>
Visited<Visit> visit_reducer(const Recipe& recipe, Visit visit) {
  switch (recipe.combine) {
    case Combine::kAdd:
    case Combine::kMultiply:
      return visit_arithmetic<Element>(recipe, visit);
    case Combine::kMax:
      if constexpr (kIsFloat<Element>) {
        if (recipe.lift == Lift::kAbs) {
          return visit(
              Tag<Reducer<Element, Lift::kAbs, Extreme<Element, /*kGreatest=*/true>, Element>>{});
        }
      }
      return visit(
          Tag<Reducer<Element, Lift::kSame, Extreme<Element, /*kGreatest=*/true>, Element>>{});
    case Combine::kMin:
      return visit(
          Tag<Reducer<Element, Lift::kSame, Extreme<Element, /*kGreatest=*/false>, Element>>{});
    case Combine::kOr:
      return visit_bitwise<Element, Or>(recipe, visit);
    case Combine::kAnd:
      return visit_bitwise<Element, And>(recipe, visit);
    case Combine::kXor:
      return visit_bitwise<Element, Xor>(recipe, visit);
    case Combine::kArgmax:
      return visit(
          Tag<Reducer<Element, Lift::kSame, ArgExtreme<Element, /*kGreatest=*/true>, int64_t>>{});
    case Combine::kArgmin:
      return visit(
          Tag<Reducer<Element, Lift::kSame, ArgExtreme<Element, /*kGreatest=*/false>, int64_t>>{});
  }
  return {};
}

}  // namespace redux
