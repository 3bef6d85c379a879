// Runs a reduction whose shape is new on a general kernel, which takes any sizes and strides.
// Having Python plan the call (choose a kernel and pack its parameters) would take twenty times as
// long as torch's whole call, and ragged data may never bring that shape again.
#pragma once

#include "runtime/plans.h"

namespace redux::runtime {

// Returns a plan for this call only, adapted from that of a call which differed only in its sizes,
// strides and address. Returns null if there was no such call, if the general kernel does not suit
// this input, or if this shape was seen recently and so is worth planning in Python.
std::shared_ptr<const Plan> plan_for_a_new_shape(const std::string& op, Arguments arguments);

}  // namespace redux::runtime
