// Under the override or `invariant`, hands a call of torch's operator on plain floats to ours that
// has the same parameters, without entering Python. torch_reduce_ops/_integrations/switch/ takes
// every other call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/kernel.h"

namespace redux::runtime {

// Whether it is one of the four that our operators take.
bool is_float(c10::ScalarType dtype);

class Namesake {
 public:
  // Ours has each parameter that torch's has, by the same name but perhaps for the first.
  Namesake(const c10::OperatorHandle& torchs, const c10::OperatorHandle& ours);

  // Returns whether the call was made.
  bool call(c10::DispatchKeySet keys, c10::Stack* stack) const;

 private:
  bool torch_might_save_a_copy(Arguments given) const;

  c10::OperatorHandle ours_;
  size_t given_count_;
  std::vector<int> sources_;  // For each of our parameters, its place among torch's, or -1.
  bool is_product_, is_rms_norm_;
};

}  // namespace redux::runtime
