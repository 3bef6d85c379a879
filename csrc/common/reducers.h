// A reducer is the code for one recipe (recipe.h): it lifts an element to an accumulator, combines
// two accumulators (combiners.h), and finishes a total. The CPU's and the GPU's kernels are
// templates over it.
#pragma once

#include "common/combiners.h"
#include "common/recipe.h"

namespace redux {

// The half of a reducer that never sees an element, so that reducers can share the code for it.
template <class Combiner, class Result_>
struct Accumulator : Combiner {
  using Acc = typename Combiner::Acc;
  using Result = Result_;

  // Returns the result for a row of `length` elements, before it is rounded to Result.
  static REDUX_INLINE auto finish(Acc total, Finish step, int64_t length) {
    if constexpr (Combiner::kIndexed) {
      return total.index;
    } else if constexpr (std::is_same_v<Combiner, Add<Acc>> && Combiner::kOrdered) {
      // The fixed order adds the chunks to +0.0, which turns a total of -0.0 into +0.0.
      total = Acc(0) + total;
      switch (step) {
        case Finish::kNone:
          break;
        case Finish::kDivideByLength:
          return total / Acc(length);
        case Finish::kSquareRoot:
          return std::sqrt(total);
      }
      return total;
    } else {
      return total;
    }
  }

  // Whether the result is stored as an accumulator: 16-bit floats may be summed to float32.
  static REDUX_INLINE bool stores_acc(const Recipe& recipe) {
    return Combiner::kOrdered && sizeof(Result) == 2 && recipe.result == Scalar::kF32;
  }

  // Finishes a total, and writes it to `out[offset]`.
  static REDUX_INLINE void store(void* out, int64_t offset, Acc total, const Recipe& recipe,
                                 int64_t length) {
    auto value = finish(total, recipe.finish, length);
    if (stores_acc(recipe)) {
      static_cast<decltype(value)*>(out)[offset] = value;
    } else {
      static_cast<Result*>(out)[offset] = Result(value);
    }
  }
};

// Adds the steps that read elements.
template <class Element_, Lift kLift_, class Combiner, class Result>
struct Reducer : Accumulator<Combiner, Result> {
  using Element = Element_;
  using Acc = typename Combiner::Acc;
  using Operation = Combiner;
  using Totals = Accumulator<Combiner, Result>;
  static constexpr Lift kLift = kLift_;

  // Returns an element that changes no result, to stand in for those past a row's end.
  static REDUX_INLINE Element padding() {
    if constexpr (Combiner::kIndexed) {
      return Element(Combiner::identity().value);
    } else {
      return Element(Register<Element>(kLift == Lift::kAbs ? Acc(0) : Combiner::identity()));
    }
  }

  // Returns the accumulator for one element, whose position in its row is `index`.
  static REDUX_INLINE Acc lift(Register<Element> value, int64_t index) {
    if constexpr (Combiner::kIndexed) {
      return {value, index};
    } else if constexpr (kLift == Lift::kDropNan) {
      return value == value ? value : 0;
    } else if constexpr (kLift == Lift::kAbs) {
      return std::fabs(value);
    } else if constexpr (kLift == Lift::kSquare) {
      return Acc(value) * Acc(value);
    } else if constexpr (kLift == Lift::kNonzero) {
      return value != 0;
    } else {
      static_assert(kLift == Lift::kSame);
      return Acc(value);
    }
  }

  // Returns the subtree over `elements`, whose positions in the row are `first`, `first + step`,
  // ...
  template <class Loaded, int kCount>
  static REDUX_INLINE Acc reduce(const Loaded (&elements)[kCount], int64_t first, int step = 1) {
    if constexpr (Combiner::kIndexed) {
      // This goes from left to right, so that no 64-bit index is compared or moved.
      typename Combiner::Value best = elements[0];
      int best_position = 0;
      REDUX_UNROLL
      for (int i = 1; i < kCount; ++i) {
        const typename Combiner::Value value = elements[i];
        const bool better = Combiner::beats(value, best);
        best = better ? value : best;
        best_position = better ? i : best_position;
      }
      return {best, first + best_position * step};
    } else if constexpr (std::is_same_v<Combiner, Add<uint64_t>> && sizeof(Element) <= 2) {
      int32_t sum = 0;  // So few narrow integers cannot overflow it.
      REDUX_UNROLL
      for (int i = 0; i < kCount; ++i) sum += int32_t(lift(elements[i], 0));
      return Acc(sum);
    } else {
      Acc values[kCount];
      REDUX_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = lift(elements[i], 0);
      return combine_tree<Combiner>(values);
    }
  }
};

}  // namespace redux
