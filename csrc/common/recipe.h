// A reduction as three steps: lift each element to an accumulator, combine the accumulators, and
// finish the total.
#pragma once

#include "common/basics.h"

namespace redux {

enum class Lift : int64_t { kSame, kDropNan, kAbs, kSquare, kNonzero };
enum class Combine : int64_t { kAdd, kMultiply, kMax, kMin, kOr, kAnd, kXor, kArgmax, kArgmin };
enum class Finish : int64_t { kNone, kDivideByLength, kSquareRoot };

struct Recipe {
  Scalar element;
  Scalar result;
  Lift lift;
  Combine combine;
  Finish finish;
};

}  // namespace redux
