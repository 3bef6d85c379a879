#include "cpu/reduce/loops.h"

#include "common/catalog.h"
#include "cpu/reduce/eights.h"
#include "cpu/reduce/strips.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

template <class R>
REDUX_INLINE void lift(Strip strip, char* buffer) {
  const auto* __restrict elements = reinterpret_cast<const typename R::Element*>(strip.first);
  auto* __restrict accs = reinterpret_cast<typename R::Acc*>(buffer);
  for (int64_t i = 0; i < strip.count; ++i) {
    accs[i] = R::lift(elements[i * strip.stride], strip.index + i * strip.index_step);
  }
}

template <class R>
REDUX_INLINE void lift_padded(Strip strip, int64_t length, int64_t span, char* buffer) {
  const auto* __restrict elements = reinterpret_cast<const typename R::Element*>(strip.first);
  auto* __restrict accs = reinterpret_cast<typename R::Acc*>(buffer);
  for (int64_t i = 0; i < strip.count * span; ++i) accs[i] = R::identity();
  for (int64_t row = 0; row < strip.count; ++row, elements += strip.stride, accs += span) {
    for (int64_t i = 0; i < length; ++i) accs[i] = R::lift(elements[i], i);
  }
}

template <class R>
REDUX_INLINE void lift_fours_by(Strip strip, int64_t stride, int64_t gap,
                                typename R::Acc* __restrict accs) {
  using Element = typename R::Element;
  const auto* __restrict elements = reinterpret_cast<const Element*>(strip.first);
  for (int64_t i = 0; i < strip.count; ++i) {
    const Element* at = elements + i * stride;
    // Widened first: the compiler vectorizes plain numbers, but not copies of a 16-bit float's
    // struct.
    const Register<Element> four[4] = {at[0], at[gap], at[2 * gap], at[3 * gap]};
    accs[i] = R::reduce(four, strip.index + i * strip.index_step);
  }
}

// Constant strides for rows and for columns let the compiler use whole vectors.
template <class R>
REDUX_INLINE void lift_fours(Strip strip, int64_t gap, char* buffer) {
  auto* accs = reinterpret_cast<typename R::Acc*>(buffer);
  if (!R::kIndexed && strip.stride == 4 && gap == 1) {
    lift_fours_by<R>(strip, 4, 1, accs);
  } else if (!R::kIndexed && strip.stride == 1) {
    lift_fours_by<R>(strip, 1, gap, accs);
  } else {
    lift_fours_by<R>(strip, strip.stride, gap, accs);
  }
}

template <class A>
REDUX_INLINE void halve(const char* source, int64_t count, char* target) {
  const auto* __restrict from = reinterpret_cast<const typename A::Acc*>(source);
  auto* __restrict to = reinterpret_cast<typename A::Acc*>(target);
  for (int64_t i = 0; i < count / 2; ++i) to[i] = A::combine(from[2 * i], from[2 * i + 1]);
  if (count % 2) to[count / 2] = from[count - 1];
}

template <class A>
REDUX_INLINE void merge(const char* source, int64_t count, char* target) {
  const auto* __restrict from = reinterpret_cast<const typename A::Acc*>(source);
  auto* __restrict to = reinterpret_cast<typename A::Acc*>(target);
  for (int64_t i = 0; i < count; ++i) to[i] = A::combine(to[i], from[i]);
}

template <class A>
REDUX_INLINE void store(const char* buffer, int64_t count, void* out, int64_t offset,
                        int64_t stride, const Recipe* wanted, int64_t length) {
  const auto* __restrict accs = reinterpret_cast<const typename A::Acc*>(buffer);
  const Recipe recipe = *wanted;
  if (recipe.finish == Finish::kNone && !A::stores_acc(recipe)) {
    auto* __restrict results = static_cast<typename A::Result*>(out) + offset;
    for (int64_t i = 0; i < count; ++i)
      results[i * stride] = A::finish(accs[i], Finish::kNone, length);
  } else {
    for (int64_t i = 0; i < count; ++i) A::store(out, offset + i * stride, accs[i], recipe, length);
  }
}

}  // namespace

Loops find_loops(const Recipe& recipe) {
  return visit_scalar(recipe.element, [&](auto element) -> Loops {
    return visit_reducer<typename decltype(element)::type>(recipe, [](auto reducer) -> Loops {
      using R = typename decltype(reducer)::type;
      using A = typename R::Totals;
      using Element = typename R::Element;
      Loops loops{sizeof(Element), sizeof(typename R::Acc), R::kOrdered, R::kIndexed};
      const Element padding = R::padding();
      std::memcpy(&loops.padding, &padding, sizeof(padding));
      loops.lift = vectorized<lift<R>>();
      loops.lift_padded = vectorized<lift_padded<R>>();
      loops.lift_fours = vectorized<lift_fours<R>>();
      if constexpr (Lanewise<typename R::Operation>::kExists &&
                    (R::kOrdered || sizeof(typename R::Element) >= 4)) {
        loops.lift_eights = vectorized<lift_eights<R>>();
        loops.combine_eights = vectorized<combine_eights<typename R::Operation>>();
#ifdef REDUX_CONVERTS_HALVES
        if constexpr (std::is_same_v<Element, Half> && std::is_same_v<typename R::Acc, float>) {
          if (converts_halves()) loops.lift_eights = lift_eights_of_halves<R>;
        }
#endif
      }
      if constexpr (!R::kOrdered) loops.reduce_strip = vectorized<reduce_strip<R>>();
      loops.halve = vectorized<halve<A>>();
      loops.merge = vectorized<merge<A>>();
      loops.store = vectorized<store<A>>();
      return loops;
    });
  });
}

}  // namespace redux::cpu
