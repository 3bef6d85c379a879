// Launches a kernel that Triton has compiled and loaded.
#pragma once

#include <string_view>

namespace redux::runtime {

// A Launcher (common/launcher.h), whose parameters are written by `Launch.packed` in
// torch_reduce_ops/_backends/triton/launch.py.
const char* launch_triton(std::string_view params, void* const* buffers, void* stream);

}  // namespace redux::runtime
