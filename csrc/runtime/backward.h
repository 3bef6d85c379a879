// The autograd node of a repeated call. Its backward is the operator's own, in Python, except for
// a plain sum or mean.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include "runtime/plans.h"

namespace redux::runtime {

// Returns the results, with the node as their `grad_fn`.
torch::autograd::variable_list with_backward(const Plan& plan, Arguments arguments,
                                             torch::autograd::variable_list results);

}  // namespace redux::runtime
