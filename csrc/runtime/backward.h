// The autograd node of a call that C++ has run without entering Python. The node's backward calls
// the operator's Python `backward`, except that C++ computes the gradient of a plain sum or mean.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include "runtime/plans.h"

namespace redux::runtime {

// Returns the results, with the node as their `grad_fn`.
torch::autograd::variable_list with_backward(const Plan& plan, Arguments arguments,
                                             torch::autograd::variable_list results);

}  // namespace redux::runtime
