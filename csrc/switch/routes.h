// Routes the calls of torch's operators while `invariant`, `audit` or `override_torch` is entered.
//
// A route belongs to one entry of the dispatcher's table. It sends each call to torch's original
// kernel, to a fast path (fast_path.h), or to Python. The Python kernels are registered on a shadow
// operator, such as `redux_aten::sum` for `aten::sum`, and come in layers that are switched on and
// off together. torch_reduce_ops/_integrations/switch/dispatcher.py has both, and says why.
#pragma once

#include <cstdint>
#include <string>

namespace redux::the_switch {

struct RouteOptions {
  std::string op, dispatch_key;  // Such as "aten::sum.out" and "CPU".
  int layers;                    // A bit for each layer that has a Python kernel here.
  bool only_floats;              // Whether those kernels all pass on a call that has no floats.
  int fast_path_layer;           // The layer whose kernel has a fast path, or 0.
  std::string fast_path;         // Its name.
  std::string fast_path_target;  // The operator that it calls, or nothing.
};

// Adds a route or replaces it. With no layers, the entry's calls go to torch's kernel again.
void set_route(const RouteOptions& options);

// Puts these layers in effect, and no others.
void activate_layers(int layers);

// Returns how many operators have been defined in this process. It tells Python when to look for
// new ones.
int64_t count_definitions();

}  // namespace redux::the_switch
