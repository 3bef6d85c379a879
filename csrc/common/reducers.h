// A reducer lifts an element to an accumulator, combines two, and finishes one. The CPU and CUDA
// kernels are generic over it.
#pragma once

#include "common/combiners.h"
#include "common/recipe.h"

namespace redux {

// The half of a reducer that never sees an element, so that reducers can share the code for it.
template <class Combiner, class Result_>
struct Accumulator : Combiner {
  using Acc = typename Combiner::Acc;
  using Result = Result_;

  static REDUX_INLINE auto finish(Acc total, Finish step, int64_t length) {
    if constexpr (Combiner::kIndexed) {
      return total.index;
    } else if constexpr (std::is_same_v<Combiner, Add<Acc>> && Combiner::kOrdered) {
      total = Acc(0) + total;  // The fold over chunks starts from +0.0, which a lone -0.0 shows.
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

  // A sum of 16-bit floats may be asked for in float32.
  static REDUX_INLINE bool stores_acc(const Recipe& recipe) {
    return Combiner::kOrdered && sizeof(Result) == 2 && recipe.result == Scalar::kF32;
  }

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

template <class Element_, Lift kLift_, class Combiner, class Result>
struct Reducer : Accumulator<Combiner, Result> {
  using Element = Element_;
  using Acc = typename Combiner::Acc;
  using Operation = Combiner;
  using Totals = Accumulator<Combiner, Result>;
  static constexpr Lift kLift = kLift_;

  // An element that changes no result, to stand in past a row's end.
  static REDUX_INLINE Element padding() {
    if constexpr (Combiner::kIndexed) {
      return Element(Combiner::identity().value);
    } else {
      return Element(Register<Element>(kLift == Lift::kAbs ? Acc(0) : Combiner::identity()));
    }
  }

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

  // The subtree over `elements`, whose places in the row are `first`, `first + step`, ...
  template <class Loaded, int kCount>
  static REDUX_INLINE Acc reduce(const Loaded (&elements)[kCount], int64_t first, int step = 1) {
    if constexpr (Combiner::kIndexed) {
      // In order, so that no 64-bit index is compared or moved.
      typename Combiner::Value best = elements[0];
      int place = 0;
      REDUX_UNROLL
      for (int i = 1; i < kCount; ++i) {
        const typename Combiner::Value value = elements[i];
        const bool better = Combiner::beats(value, best);
        best = better ? value : best;
        place = better ? i : place;
      }
      return {best, first + place * step};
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
