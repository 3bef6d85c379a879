// Compiles the loops of `Loops` for each reducer in common/catalog.h. loops.h says what each loop
// computes. A reducer is the code for one reduction and dtype: it "lifts" an element to an
// accumulator, combines two accumulators, and "finishes" a total into a result.
#include "cpu/reduce/loops.h"

#include "common/catalog.h"
#include "cpu/reduce/eights.h"
#include "cpu/reduce/strips.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

template <class Reducer>
REDUX_INLINE void lift(Strip strip, char* buffer) {
  const auto* __restrict elements = reinterpret_cast<const typename Reducer::Element*>(strip.first);
  auto* __restrict accs = reinterpret_cast<typename Reducer::Acc*>(buffer);
  for (int64_t i = 0; i < strip.count; ++i) {
    accs[i] = Reducer::lift(elements[i * strip.stride], strip.index + i * strip.index_step);
  }
}

template <class Reducer>
REDUX_INLINE void lift_padded(Strip strip, int64_t length, int64_t padded_length, char* buffer) {
  const auto* __restrict elements = reinterpret_cast<const typename Reducer::Element*>(strip.first);
  auto* __restrict accs = reinterpret_cast<typename Reducer::Acc*>(buffer);
  for (int64_t i = 0; i < strip.count * padded_length; ++i) accs[i] = Reducer::identity();
  for (int64_t row = 0; row < strip.count; ++row, elements += strip.stride, accs += padded_length) {
    for (int64_t i = 0; i < length; ++i) accs[i] = Reducer::lift(elements[i], i);
  }
}

// Implements `lift_fours`, with `stride` in place of the strip's own stride.
template <class Reducer>
REDUX_INLINE void lift_fours_by(Strip strip, int64_t stride, int64_t gap,
                                typename Reducer::Acc* __restrict accs) {
  using Element = typename Reducer::Element;
  const auto* __restrict elements = reinterpret_cast<const Element*>(strip.first);
  for (int64_t i = 0; i < strip.count; ++i) {
    const Element* first = elements + i * stride;
    // The elements are widened first, since the compiler vectorizes plain numbers, but not copies
    // of the struct that holds a 16-bit float.
    const Register<Element> four[4] = {first[0], first[gap], first[2 * gap], first[3 * gap]};
    accs[i] = Reducer::reduce(four, strip.index + i * strip.index_step);
  }
}

// The usual strides of rows and of columns are passed on as constants, which lets the compiler use
// whole vectors.
template <class Reducer>
REDUX_INLINE void lift_fours(Strip strip, int64_t gap, char* buffer) {
  auto* accs = reinterpret_cast<typename Reducer::Acc*>(buffer);
  if (!Reducer::kIndexed && strip.stride == 4 && gap == 1) {
    lift_fours_by<Reducer>(strip, /*stride=*/4, /*gap=*/1, accs);
  } else if (!Reducer::kIndexed && strip.stride == 1) {
    lift_fours_by<Reducer>(strip, /*stride=*/1, gap, accs);
  } else {
    lift_fours_by<Reducer>(strip, strip.stride, gap, accs);
  }
}

// The remaining loops work only on accumulators. `Totals` is the part of a reducer that does not
// depend on the element type, so reducers with the same `Totals` share these loops.
template <class Totals>
REDUX_INLINE void halve(const char* source, int64_t count, char* target) {
  const auto* __restrict from = reinterpret_cast<const typename Totals::Acc*>(source);
  auto* __restrict to = reinterpret_cast<typename Totals::Acc*>(target);
  for (int64_t i = 0; i < count / 2; ++i) to[i] = Totals::combine(from[2 * i], from[2 * i + 1]);
  if (count % 2) to[count / 2] = from[count - 1];
}

template <class Totals>
REDUX_INLINE void merge(const char* source, int64_t count, char* target) {
  const auto* __restrict from = reinterpret_cast<const typename Totals::Acc*>(source);
  auto* __restrict to = reinterpret_cast<typename Totals::Acc*>(target);
  for (int64_t i = 0; i < count; ++i) to[i] = Totals::combine(to[i], from[i]);
}

template <class Totals>
REDUX_INLINE void store(const char* buffer, int64_t count, void* out, int64_t offset,
                        int64_t stride, const Recipe* recipe_pointer, int64_t length) {
  const auto* __restrict accs = reinterpret_cast<const typename Totals::Acc*>(buffer);
  const Recipe recipe = *recipe_pointer;  // A copy, which the stores cannot alias.
  // The usual case gets a loop with no run-time choice in it, which can be vectorized.
  if (recipe.finish == Finish::kNone && !Totals::stores_acc(recipe)) {
    auto* __restrict results = static_cast<typename Totals::Result*>(out) + offset;
    for (int64_t i = 0; i < count; ++i)
      results[i * stride] = Totals::finish(accs[i], Finish::kNone, length);
  } else {
    for (int64_t i = 0; i < count; ++i)
      Totals::store(out, offset + i * stride, accs[i], recipe, length);
  }
}

}  // namespace

Loops find_loops(const Recipe& recipe) {
  return visit_scalar(recipe.element, [&](auto element) -> Loops {
    return visit_reducer<typename decltype(element)::type>(recipe, [](auto reducer) -> Loops {
      using Reducer = typename decltype(reducer)::type;
      using Totals = typename Reducer::Totals;
      using Element = typename Reducer::Element;
      using Acc = typename Reducer::Acc;
      using Combiner = typename Reducer::Operation;
      Loops loops{sizeof(Element), sizeof(Acc), Reducer::kOrdered, Reducer::kIndexed};
      const Element padding = Reducer::padding();
      std::memcpy(&loops.padding, &padding, sizeof(padding));
      loops.lift = vectorized<lift<Reducer>>();
      loops.lift_padded = vectorized<lift_padded<Reducer>>();
      loops.lift_fours = vectorized<lift_fours<Reducer>>();
      if constexpr (Lanewise<Combiner>::kExists && (Reducer::kOrdered || sizeof(Element) >= 4)) {
        loops.lift_eights = vectorized<lift_eights<Reducer>>();
        loops.combine_eights = vectorized<combine_eights<Combiner>>();
#ifdef REDUX_F16C
        if constexpr (std::is_same_v<Element, Half> && std::is_same_v<Acc, float>) {
          if (has_f16c()) loops.lift_eights = lift_eights_of_halves<Reducer>;
        }
#endif
      }
      if constexpr (!Reducer::kOrdered) loops.reduce_strip = vectorized<reduce_strip<Reducer>>();
      loops.halve = vectorized<halve<Totals>>();
      loops.merge = vectorized<merge<Totals>>();
      loops.store = vectorized<store<Totals>>();
      return loops;
    });
  });
}

}  // namespace redux::cpu
