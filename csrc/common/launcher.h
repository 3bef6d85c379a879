// How Python and the C++ runtime (csrc/runtime/) call into a library of kernels. A launcher is a
// host function that runs a kernel. Each group of operators registers its launchers by name, and
// the library's Python module hands out their addresses.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <string_view>

namespace redux {

// `params` is a struct that Python has packed. `buffers` has the address of each of the kernel's
// tensors, or null for one that is absent. Returns null on success, or an error message.
using Launcher = const char* (*)(std::string_view params, void* const* buffers, void* stream);

constexpr int kMaxBuffers = 16;
// The error for parameters that do not match what this library was compiled to take.
constexpr char kOutOfDate[] = "the compiled library is out of date; reinstall the package";
constexpr char kOutOfHostMemory[] = "out of host memory";

// Returns the registered launchers. The symbol is hidden, so that each library has its own map.
__attribute__((visibility("hidden"))) inline std::map<std::string, Launcher>& launchers() {
  static std::map<std::string, Launcher> by_name;
  return by_name;
}

// Defining a static object of this type registers a launcher when the library is loaded.
struct RegisterLauncher {
  RegisterLauncher(const char* name, Launcher launcher) { launchers()[name] = launcher; }
};

// Makes a Launcher of a function whose parameters are one struct.
template <class Params, const char* (*kRun)(const Params&, void* const*, void*)>
const char* unpacking(std::string_view bytes, void* const* buffers, void* stream) {
  Params params;
  if (bytes.size() != sizeof(Params)) return kOutOfDate;
  std::memcpy(&params, bytes.data(), sizeof(Params));
  return kRun(params, buffers, stream);
}

}  // namespace redux
