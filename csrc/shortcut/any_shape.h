// A reduction's first call with a shape. Planning it in Python would take twenty times as long as
// torch's whole call, and ragged data may never bring that shape again.
#pragma once

#include "shortcut/launches.h"

namespace redux::shortcut {

// Fills in the launch of a general kernel, if Python has planned this call for another shape. Null
// if not, or if this shape has come lately: then it is worth a plan of its own.
std::shared_ptr<const Launches> for_a_new_shape(const std::string& op, Arguments arguments);

}  // namespace redux::shortcut
