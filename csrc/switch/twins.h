// Sends calls of an operator to its twin, whose namespace starts with "redux_" and which holds
// Python kernels. torch_reduce_ops/_integrations/switch/dispatcher.py says why those are not
// registered directly.
#pragma once

#include <cstdint>
#include <string>

namespace redux::runtime {

// One entry of the dispatcher's table, and when its calls go to the twin.
struct RouteOptions {
  std::string op, dispatch_key;  // Such as "aten::sum.out" and "CPU".
  int layers;                    // A bit for each layer of the switch that has a kernel here.
  bool only_floats;              // Whether those kernels all pass on a call that has no floats.
  // If the first active layer is among `native_layers`, C++ takes the common calls itself: as a
  // `Namesake` of our operator `namesake`, in `WholeVectors` with torch's `out_overload`, or by the
  // operator's `QuickCover`.
  int native_layers;
  std::string namesake, out_overload;
};

// Adds a route or replaces it. With no layers, the entry's calls go to torch's kernel again.
void set_route(const RouteOptions& options);

// Puts these layers in effect, and no others.
void switch_layers(int layers);

// How many operators have been defined in this process. It tells Python when to look for new ones.
int64_t count_definitions();

}  // namespace redux::runtime
