// Sends calls of an operator to its twin, whose namespace starts with "redux_" and which holds
// Python kernels. torch_reduce_ops/_integrations/switch/dispatcher.py says why those are not
// registered directly.
#pragma once

#include <string>

namespace redux::shortcut {

// Forwards one entry of the dispatcher's table, or restores it. `op` is such as "aten::sum.out".
// With `to_namesake`, the calls that `call_namesake` takes do not reach the twin.
void forward_to_twin(const std::string& op, const std::string& dispatch_key, bool forwarded,
                     bool to_namesake);

}  // namespace redux::shortcut
