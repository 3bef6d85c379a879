// The dispatcher kernel that repeats a planned call without entering Python.
#pragma once

#include "runtime/plans.h"

namespace redux::runtime {

// Whether no mode, subclass or lazy flag stands between autograd and a device's kernel.
bool only_a_device_is_left(c10::DispatchKeySet keys);

// Puts the kernel in front of the Python kernels of one overload of `redux::<op>`. `elementwise`
// says that `out` may be exactly an input. `current_stream` is the address of
// aoti_torch_get_current_cuda_stream, or null if torch has no CUDA.
void register_kernel(const std::string& op, const std::string& overload, bool differentiable,
                     bool elementwise, void* current_stream);

}  // namespace redux::runtime
