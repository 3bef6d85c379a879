// Launches a kernel that Triton has compiled and loaded.
#pragma once

#include <string_view>

namespace redux::shortcut {

// A Launcher, for the words that `Launch.packed` in _backends/triton/launch.py writes. It fails,
// and launches nothing, until Python has run that kernel once.
const char* launch_triton(std::string_view params, void* const* buffers, void* stream);

}  // namespace redux::shortcut
