// Launches a kernel that Triton has compiled and loaded.
#pragma once

#include <string_view>

namespace redux::runtime {

// This has the signature of a Launcher (common/launcher.h), so it returns null or an error message.
// `Launch.packed` in torch_reduce_ops/_backends/triton/launch.py writes its parameters.
const char* launch_triton(std::string_view params, void* const* buffers, void* stream);

}  // namespace redux::runtime
