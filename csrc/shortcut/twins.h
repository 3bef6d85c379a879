// Sends calls of aten operators to their twins in the namespace redux_aten, which hold Python
// kernels. torch_reduce_ops/_integrations/override/dispatcher.py says why those are not registered
// directly.
#pragma once

#include <string>
#include <vector>

namespace redux::shortcut {

struct TableEntry {
  std::string op;  // Such as "aten::sum.out".
  std::string dispatch_key;
};

// Forwards these entries of the dispatcher's table, and restores the ones forwarded before.
void forward_to_twins(const std::vector<TableEntry>& entries);

}  // namespace redux::shortcut
