// Implements `Loops::reduce_strip` (loops.h), for the reductions whose result does not depend on
// the order, such as a maximum or an integer sum. A strip is `count` evenly spaced elements of one
// row, and must not be empty. Each function writes one accumulator to `buffer`. `Reducer::lift`
// converts an element to an accumulator.
#pragma once

#include "common/reducers.h"
#include "cpu/reduce/loops.h"
#include "cpu/vectorize.h"

namespace redux::cpu {

// Calls `visit(offset)` for each element of the strip, in loops that can be vectorized. A long
// contiguous strip is cut into kStreams parts that are read together, which is faster
// (vectorize.h). Each part is a multiple of 64 elements, and a last loop takes what is left over.
template <class Element, class Visit>
REDUX_INLINE void for_each_in_any_order(Strip strip, Visit visit) {
  if (strip.stride != 1) {
    for (int64_t i = 0; i < strip.count; ++i) visit(i * strip.stride);
    return;
  }
  const int64_t per_stream =
      suits_streams(strip.count * sizeof(Element)) ? strip.count / (64 * kStreams) * 64 : 0;
  for (int64_t i = 0; i < per_stream; ++i) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream) visit(stream * per_stream + i);
  }
  for (int64_t i = kStreams * per_stream; i < strip.count; ++i) visit(i);
}

// Reduces into an integer accumulator, which the compiler vectorizes by itself.
template <class Reducer>
REDUX_INLINE void combine_integers(Strip strip, char* buffer) {
  using Element = typename Reducer::Element;
  const auto* elements = reinterpret_cast<const Element*>(strip.first);
  typename Reducer::Acc total = Reducer::identity();
  for_each_in_any_order<Element>(strip, [&](int64_t offset) {
    total = Reducer::combine(total, Reducer::lift(elements[offset], /*index=*/0));
  });
  *reinterpret_cast<typename Reducer::Acc*>(buffer) = total;
}

// Finds the maximum or the minimum of floats by comparing their bits as integers, which takes one
// instruction. As unsigned integers, the floats are in this order:
//
//   +0.0 ... +inf, +NaN, -0.0 ... -inf, -NaN
//
// Three elements are kept. The greatest as a signed integer is the largest positive float, and the
// greatest as an unsigned integer is the most negative float. The least as an unsigned integer is
// the float nearest to zero if all have the same sign. So both extremes are among those three, and
// so is a NaN if there is any.
template <class Reducer>
REDUX_INLINE void find_float_extreme(Strip strip, char* buffer) {
  using Element = typename Reducer::Element;
  using Unsigned = Bits<Element>;
  using Signed = std::make_signed_t<Unsigned>;
  // There are two views of the elements, since a conversion in the loop would keep it from being
  // vectorized.
  const auto* bits = reinterpret_cast<const Unsigned*>(strip.first);
  const auto* signed_bits = reinterpret_cast<const Signed*>(strip.first);
  Unsigned least = bits[0], greatest = bits[0];
  Signed greatest_signed = signed_bits[0];
  for_each_in_any_order<Element>(strip, [&](int64_t offset) {
    least = bits[offset] < least ? bits[offset] : least;
    greatest = bits[offset] > greatest ? bits[offset] : greatest;
    greatest_signed = signed_bits[offset] > greatest_signed ? signed_bits[offset] : greatest_signed;
  });
  const auto lift = [](Unsigned word) {
    return Reducer::lift(same_bits<Element>(word), /*index=*/0);
  };
  *reinterpret_cast<typename Reducer::Acc*>(buffer) =
      Reducer::combine(Reducer::combine(lift(least), lift(greatest)), lift(greatest_signed));
}

// Finds argmax or argmin in two passes: first the best value, and then its first position. A loop
// that carried an index would not be vectorized.
template <class Reducer>
REDUX_INLINE void find_indexed_extreme(Strip strip, char* buffer) {
  using Value = typename Reducer::Value;
  constexpr int kLanes = 32;
  const auto* __restrict elements = reinterpret_cast<const typename Reducer::Element*>(strip.first);
  const auto better = [](Value a, Value b) { return Reducer::beats(b, a) ? b : a; };
  Value best = elements[0];
  int64_t position = 0;
  if (strip.stride == 1 && strip.count >= 2 * kLanes) {
    Value lanes[kLanes];
    for (Value& lane : lanes) lane = best;
    for (; position + kLanes <= strip.count; position += kLanes) {
#pragma GCC unroll 1
      for (int i = 0; i < kLanes; ++i) lanes[i] = better(lanes[i], elements[position + i]);
    }
    for (const Value lane : lanes) best = better(best, lane);
  }
  for (; position < strip.count; ++position) best = better(best, elements[position * strip.stride]);
  position = 0;
  while (Reducer::beats(best, elements[position * strip.stride])) ++position;
  *reinterpret_cast<typename Reducer::Acc*>(buffer) = {best, strip.index + position};
}

template <class Reducer>
REDUX_INLINE void reduce_strip(Strip strip, char* buffer) {
  if constexpr (Reducer::kIndexed) {
    find_indexed_extreme<Reducer>(strip, buffer);
  } else if constexpr (kIsFloat<typename Reducer::Acc>) {
    find_float_extreme<Reducer>(strip, buffer);
  } else {
    combine_integers<Reducer>(strip, buffer);
  }
}

}  // namespace redux::cpu
