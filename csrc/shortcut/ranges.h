// Gives `arange` on the CPU the values that `invariant` promises, without entering Python.
// torch_reduce_ops/_integrations/switch/covers/tails.py says why, and takes the 16-bit floats.
#pragma once

#include "shortcut/launches.h"

namespace redux::shortcut {

// `stack` ends with the arguments of `arange.start_out`, and `call_torch` runs torch's kernel on
// it. Returns whether the call was made.
template <class CallTorch>
bool fill_range(c10::Stack* stack, CallTorch call_torch) {
  const Arguments given = torch::jit::last(*stack, 4);
  const at::Tensor out = given[3].toTensor();
  const c10::ScalarType dtype = out.scalar_type();
  if ((dtype != at::kFloat && dtype != at::kDouble) || !out.is_contiguous()) return false;
  const double start = given[0].toScalar().toDouble(), step = given[2].toScalar().toDouble();
  call_torch();  // It checks the arguments, and gives `out` its size.
  const auto fill = [&](auto* values) {
    for (int64_t i = 0, count = out.numel(); i < count; ++i) values[i] = double(i) * step + start;
  };
  dtype == at::kFloat ? fill(out.mutable_data_ptr<float>()) : fill(out.mutable_data_ptr<double>());
  return true;
}

}  // namespace redux::shortcut
