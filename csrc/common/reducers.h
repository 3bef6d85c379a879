// A reducer is the code for one reduction, which a Recipe (recipe.h) describes in three steps: lift
// (convert) each element to an accumulator, combine accumulators (combiners.h), and finish the
// total. A 2-norm squares, adds, and takes a square root. The CPU's and the GPU's kernels are
// templates over a reducer. A row is all the elements that are reduced to one result.
#pragma once

#include "common/combiners.h"
#include "common/recipe.h"

namespace redux {

// The part of a reducer that works only on accumulators. Reducers that differ only in their
// elements or their lift have the same Accumulator, and so share the kernels that need nothing
// more.
template <class Combiner, class Result_>
struct Accumulator : Combiner {
  using Acc = typename Combiner::Acc;
  using Result = Result_;

  // Returns the result for a row of `length` elements, before it is rounded to Result.
  static REDUX_INLINE auto finish(Acc total, Finish step, int64_t length) {
    if constexpr (Combiner::kIndexed) {
      return total.index;
    } else if constexpr (std::is_same_v<Combiner, Add<Acc>> && Combiner::kOrdered) {
      // By definition (docs/order.md), a sum starts from +0.0. Kernels may leave that addition out,
      // since it only turns a total of -0.0 into +0.0, so it is made here.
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

  // Returns whether the result is stored in the type of the accumulator, and not as Result. That is
  // so when 16-bit floats are reduced to a float32 result.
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

// A complete reducer: an Accumulator, with the steps that read elements.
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

  // Lifts `elements` and combines them as a binary tree. kCount is a power of two. Element i has
  // the index `first + i * step` in its row, which only argmax and argmin use.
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
      int32_t sum = 0;  // kCount is far too small for 16-bit integers to overflow this.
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
