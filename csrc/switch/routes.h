// Routes the calls of torch's operators while `invariant`, `audit` or `override_torch` is entered.
//
// A *route* belongs to one entry of the dispatcher's table, which is one operator at one dispatch
// key. It sends each call to torch's original kernel, to a Python kernel, or to a C++ *fast path*
// that stands in for that Python kernel (fast_path.h).
//
// The Python kernels are registered on a *shadow operator* with the same schema, such as
// `redux_aten::sum` for `aten::sum`. They are grouped in *layers*, each of which is switched on and
// off as a whole. torch_reduce_ops/_integrations/switch/dispatcher.py defines the shadows and the
// layers, and says why they are needed.
#pragma once

#include <cstdint>
#include <string>

namespace redux::the_switch {

struct RouteOptions {
  std::string op, dispatch_key;  // Such as "aten::sum.out" and "CPU".
  int layers;                    // A bit for each layer that has a Python kernel here.
  bool only_floats;              // Whether those kernels all pass on a call that has no floats.
  int fast_path_layer;           // The bit of the layer whose kernel has a fast path, or 0.
  std::string fast_path;         // The fast path's name.
  std::string fast_path_target;  // The operator that the fast path calls. It may be empty.
};

// Adds a route or replaces it. With no layers, the entry's calls go to torch's kernel again.
void set_route(const RouteOptions& options);

// Puts in effect the layers whose bits are set, and no others.
void activate_layers(int layers);

// Returns how many operators have been defined in this process. It tells Python when to look for
// new ones.
int64_t count_definitions();

}  // namespace redux::the_switch
