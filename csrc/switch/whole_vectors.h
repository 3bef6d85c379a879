// Runs an elementwise CPU kernel of torch on nothing but whole vectors, so that an element's bits
// do not depend on its place. It takes operands of one float dtype, and copies only those that are
// not laid out as the result is. torch_reduce_ops/_integrations/switch/covers/elementwise.py says
// more, and takes every other call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/kernel.h"

namespace redux::runtime {

class WholeVectors {
 public:
  // `op` is the functional, in-place or `out=` form, and `with_out` the last of those.
  WholeVectors(const c10::OperatorHandle& op, const c10::OperatorHandle& with_out);

  // Whether this call is one rounded operation, which torch computes alike everywhere.
  bool has_one_formula(const c10::Stack& stack) const;

  // Returns whether the call was made.
  bool call(c10::DispatchKeySet keys, c10::Stack* stack) const;

 private:
  using Places = c10::SmallVector<size_t, 4>;

  void run_flat(c10::DispatchKeySet keys, c10::Stack& arguments, const Places& operands) const;

  c10::OperatorHandle with_out_;
  c10::SafeKernelFunction kernel_;  // torch's own, of `with_out_`.
  size_t given_count_;
  int written_;  // The place of the tensor that the call writes to, or -1.
  std::optional<int> alpha_;
  bool is_division_, is_power_;
};

}  // namespace redux::runtime
