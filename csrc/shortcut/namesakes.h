// Under the override or `invariant`, hands a call of torch's operator on plain floats to ours of
// the same name, without entering Python. torch_reduce_ops/_integrations/switch/ takes every other.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace redux::shortcut {

// Ours has each parameter that `op` has, by the same name but for the first. Returns whether the
// call was made.
bool call_namesake(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

}  // namespace redux::shortcut
