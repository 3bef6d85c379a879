// Makes element i of a CPU `arange` equal to `start + i * step` in float64, rounded once. In
// torch's own kernel, the rounding depends on where an element lies in a SIMD vector.
//
// This is a fast path (fast_path.h): it takes the usual calls under `invariant`, and returns false
// to leave the rest to torch_reduce_ops/_integrations/switch/covers/remainder_loops.py.
#include "switch/fast_path.h"

namespace redux::the_switch {
namespace {

// The arguments are those of `arange.start_out`: start, end, step and out.
bool arange(const Call& call) {
  const Tensor out = call.tensor(3);
  const c10::ScalarType dtype = out.scalar_type();
  if ((dtype != at::kFloat && dtype != at::kDouble) || !out.is_contiguous()) return false;
  const double start = call.arguments[0].toScalar().toDouble();
  const double step = call.arguments[2].toScalar().toDouble();
  call.original_kernel();  // It checks the arguments, and gives `out` its size.
  const auto fill = [&](auto* values) {
    for (int64_t i = 0, count = out.numel(); i < count; ++i) values[i] = double(i) * step + start;
  };
  dtype == at::kFloat ? fill(out.mutable_data_ptr<float>()) : fill(out.mutable_data_ptr<double>());
  return true;
}

const RegisterFastPath kArange{"arange", arange};

}  // namespace
}  // namespace redux::the_switch
