// The dispatcher kernel that runs a call of one of our operators without entering Python. It does
// so by repeating the plan (plans.h) that Python made for an earlier call with the same layouts.
#pragma once

#include "runtime/plans.h"

namespace redux::runtime {

// Whether the next kernel below autograd is that of the CPU or CUDA. It is not if a dispatch mode,
// a tensor subclass or a lazy negation or conjugation would get the call first.
bool only_a_device_is_left(c10::DispatchKeySet keys);

// Puts the kernel in front of the Python kernels of one overload of `redux::<op>`. `elementwise`
// says that `out` may be exactly an input. `current_stream` is the address of
// aoti_torch_get_current_cuda_stream, or null if torch has no CUDA.
void register_kernel(const std::string& op, const std::string& overload, bool differentiable,
                     bool elementwise, void* current_stream);

}  // namespace redux::runtime
