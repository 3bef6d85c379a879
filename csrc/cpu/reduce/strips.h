// Reduces a whole strip of one row at once, for the reducers that have no order to keep.
#pragma once

#include "common/reducers.h"
#include "cpu/reduce/loops.h"
#include "cpu/vectorize.h"

namespace redux::cpu {

// Calls `take(offset)` for each element of the strip, in loops that can be vectorized.
template <class Element, class Take>
REDUX_INLINE void take_in_any_order(Strip strip, Take take) {
  if (strip.stride != 1) {
    for (int64_t i = 0; i < strip.count; ++i) take(i * strip.stride);
    return;
  }
  const int64_t each =
      suits_streams(strip.count * sizeof(Element)) ? strip.count / (64 * kStreams) * 64 : 0;
  for (int64_t i = 0; i < each; ++i) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream) take(stream * each + i);
  }
  for (int64_t i = kStreams * each; i < strip.count; ++i) take(i);
}

template <class R>
REDUX_INLINE void combine_integers(Strip strip, char* buffer) {
  using Element = typename R::Element;
  const auto* elements = reinterpret_cast<const Element*>(strip.first);
  typename R::Acc total = R::identity();
  take_in_any_order<Element>(
      strip, [&](int64_t at) { total = R::combine(total, R::lift(elements[at], 0)); });
  *reinterpret_cast<typename R::Acc*>(buffer) = total;
}

// Any NaN and both extremes are among the three elements whose bits are greatest or least as
// integers, which compare in one instruction.
template <class R>
REDUX_INLINE void find_float_extreme(Strip strip, char* buffer) {
  using Element = typename R::Element;
  using Unsigned = Bits<Element>;
  using Signed = std::make_signed_t<Unsigned>;
  // Two views, since a conversion in the loop would keep it from being vectorized.
  const auto* bits = reinterpret_cast<const Unsigned*>(strip.first);
  const auto* signed_bits = reinterpret_cast<const Signed*>(strip.first);
  Unsigned least = bits[0], greatest = bits[0];
  Signed greatest_signed = signed_bits[0];
  take_in_any_order<Element>(strip, [&](int64_t at) {
    least = bits[at] < least ? bits[at] : least;
    greatest = bits[at] > greatest ? bits[at] : greatest;
    greatest_signed = signed_bits[at] > greatest_signed ? signed_bits[at] : greatest_signed;
  });
  const auto lift = [](Unsigned each) { return R::lift(same_bits<Element>(each), 0); };
  *reinterpret_cast<typename R::Acc*>(buffer) =
      R::combine(R::combine(lift(least), lift(greatest)), lift(greatest_signed));
}

// The value first and then its place, since a loop that carries an index is not vectorized.
template <class R>
REDUX_INLINE void find_indexed_extreme(Strip strip, char* buffer) {
  using Value = typename R::Value;
  constexpr int kLanes = 32;
  const auto* __restrict elements = reinterpret_cast<const typename R::Element*>(strip.first);
  const auto better = [](Value a, Value b) { return R::beats(b, a) ? b : a; };
  Value best = elements[0];
  int64_t place = 0;
  if (strip.stride == 1 && strip.count >= 2 * kLanes) {
    Value lanes[kLanes];
    for (Value& lane : lanes) lane = best;
    for (; place + kLanes <= strip.count; place += kLanes) {
#pragma GCC unroll 1
      for (int i = 0; i < kLanes; ++i) lanes[i] = better(lanes[i], elements[place + i]);
    }
    for (const Value lane : lanes) best = better(best, lane);
  }
  for (; place < strip.count; ++place) best = better(best, elements[place * strip.stride]);
  for (place = 0; R::beats(best, elements[place * strip.stride]);) ++place;
  *reinterpret_cast<typename R::Acc*>(buffer) = {best, strip.index + place};
}

template <class R>
REDUX_INLINE void reduce_strip(Strip strip, char* buffer) {
  if constexpr (R::kIndexed) {
    find_indexed_extreme<R>(strip, buffer);
  } else if constexpr (kIsFloat<typename R::Acc>) {
    find_float_extreme<R>(strip, buffer);
  } else {
    combine_integers<R>(strip, buffer);
  }
}

}  // namespace redux::cpu
