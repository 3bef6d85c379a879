// Runs a reduction's first call with a shape on a general kernel. Planning it in Python would take
// twenty times as long as torch's whole call, and ragged data may never bring that shape again.
#pragma once

#include "runtime/plans.h"

namespace redux::runtime {

// Returns a plan for this one call, made from the plan of the same call in another shape. Returns
// null if there is none, or if this shape was seen recently and so is worth a plan of its own.
std::shared_ptr<const Plan> plan_for_a_new_shape(const std::string& op, Arguments arguments);

}  // namespace redux::runtime
