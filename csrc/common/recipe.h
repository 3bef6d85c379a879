// A recipe describes a reduction as three steps: lift each element to an accumulator, combine the
// accumulators, and finish the total. A 2-norm, for example, is kSquare, kAdd and kSquareRoot.
//
// torch_reduce_ops/_core/recipe.py mirrors this file, and catalog.h finds a recipe's code.
#pragma once

#include "common/basics.h"

namespace redux {

// kDropNan turns a NaN into zero, and kNonzero turns an element into its truth value.
enum class Lift : int64_t { kSame, kDropNan, kAbs, kSquare, kNonzero };
enum class Combine : int64_t { kAdd, kMultiply, kMax, kMin, kOr, kAnd, kXor, kArgmax, kArgmin };
enum class Finish : int64_t { kNone, kDivideByLength, kSquareRoot };

struct Recipe {
  Scalar element;  // The input's dtype.
  Scalar result;   // The dtype that is stored.
  Lift lift;
  Combine combine;
  Finish finish;
};

}  // namespace redux
