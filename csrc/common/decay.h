// The factor by which a token of linear attention multiplies the state (recurrence.h).
#pragma once

#include "common/elementary.h"

namespace redux::recurrence {

// Returns exp(g). Our exp takes no positive argument, so growth is the reciprocal of a decay.
REDUX_INLINE float decay_of(float g) {
  const float decay = exp_of(-fabsf(g));
  return g > 0 ? 1 / decay : decay;
}

}  // namespace redux::recurrence
