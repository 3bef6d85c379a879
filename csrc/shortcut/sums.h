// Under the override, hands torch's plain sums of plain floats to ours without entering Python.
// torch_reduce_ops/_integrations/switch/sums.py decides about every other call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace redux::shortcut {

// `op` is an overload of torch's sum, mean, nansum, prod or linalg_vector_norm that has no `out`.
// Returns whether the call was made.
bool call_our_sum(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

}  // namespace redux::shortcut
