// How the shortcut calls into a library of kernels, whose `launchers()` gives Python the addresses.
#pragma once

#include <cstring>
#include <string_view>

namespace redux::bindings {

struct Buffers {
  const void* input;
  const void* other;  // An add's second input.
  void* out;
  void* scratch;
};

// Whether it succeeded.
using Launcher = bool (*)(std::string_view plan, const Buffers& buffers, void* stream);

template <class Plan, bool (*kRun)(const Plan&, const Buffers&, void*)>
bool launcher(std::string_view bytes, const Buffers& buffers, void* stream) {
  Plan plan;
  if (bytes.size() != sizeof(Plan)) return false;
  std::memcpy(&plan, bytes.data(), sizeof(Plan));
  return kRun(plan, buffers, stream);
}

}  // namespace redux::bindings
