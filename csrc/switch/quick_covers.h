// The usual calls of some covers, taken without entering Python, which would cost a small call ten
// times its own time. The covers in torch_reduce_ops/_integrations/switch/covers/ say what the
// results must be, and take every other call.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/kernel.h"

namespace redux::runtime {

// Runs torch's own kernel on the stack, which leaves its result there.
using CallTorch = c10::function_ref<void()>;

// `stack` ends with the call's arguments. Returns whether the call was made.
using QuickCover = bool (*)(c10::Stack& stack, CallTorch call_torch);

// Null if the operator, such as "aten::index_add_", has none.
QuickCover find_quick_cover(const std::string& op);

// A quick cover may be given only such calls: on dense tensors, and with no mode or subclass.
bool is_plain_call(c10::DispatchKeySet keys, Arguments arguments);

}  // namespace redux::runtime
