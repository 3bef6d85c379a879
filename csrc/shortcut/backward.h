// The autograd node of a repeated call. Its backward is the operator's own, in Python, but for the
// plain cases of a sum and a mean.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include "shortcut/launches.h"

namespace redux::shortcut {

// Returns the results, with the node as their `grad_fn`.
torch::autograd::variable_list with_backward(const Launches& launches, Arguments arguments,
                                             torch::autograd::variable_list results);

}  // namespace redux::shortcut
