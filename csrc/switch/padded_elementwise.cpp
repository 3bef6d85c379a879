// The fast path of the elementwise operators whose bits, on the CPU, depend on an element's
// position. A fast path (fast_path.h) takes an operator's usual calls in C++, and returns false to
// leave a call to the *cover*, the Python function that defines the results.
//
// torch's kernels take whole SIMD vectors by one formula, and the last few elements by another. So
// this runs the same kernel on flat operands whose length leaves no remainder. It takes operands of
// one float dtype, and copies only those that are not laid out as the result is. The cover is in
// torch_reduce_ops/_integrations/switch/covers/elementwise.py.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include <cstring>
#include <numeric>

#include "switch/fast_path.h"

namespace redux::the_switch {
namespace {

constexpr int64_t kLoopStep = 64;      // Two vectors of AVX-512, in 16-bit floats.
constexpr int64_t kGrainSize = 32768;  // torch gives a thread no fewer elements.

// If `count` is a multiple of this, each thread's share is whole steps of the vector loop. That
// holds whether the kernel uses all threads, or one per *grain* of kGrainSize elements. For
// example, 70000 elements are 3 grains, so with 8 threads the multiple is 64 * lcm(8, 3) = 1536.
int64_t required_multiple(int64_t count) {
  const int64_t threads = at::get_num_threads(), grains = (count + kGrainSize - 1) / kGrainSize;
  return kLoopStep * std::lcm(threads, std::clamp<int64_t>(grains, 1, threads));
}

// These two loop, because rounding `count` can change the multiple that it requires.
int64_t round_down_to_whole_steps(int64_t count) {
  while (const int64_t rest = count % required_multiple(count)) count -= rest;
  return count;
}

int64_t round_up_to_whole_steps(int64_t count) {
  while (const int64_t rest = count % required_multiple(count))
    count += required_multiple(count) - rest;
  return count;
}

bool is_laid_out_as(const Tensor& tensor, const Tensor& other) {
  if (tensor.sizes() != other.sizes()) return false;
  return tensor.strides() == other.strides() || (tensor.is_contiguous() && other.is_contiguous());
}

// The positions, among a call's arguments, of the tensors that have an element for each result. Any
// other tensor stands for a single number.
using Operands = c10::SmallVector<size_t, 4>;

// Returns the operands among the first `input_count` arguments. The list is empty if the call has a
// complex argument, or any tensor that is not a plain one on the CPU.
Operands find_operands(const Call& call, size_t input_count) {
  bool has_dims = false;
  for (const c10::IValue& argument : call.arguments) {
    if (argument.isComplexDouble()) return {};
    if (!is_tensor(argument)) continue;
    const Tensor& tensor = argument.toTensor();
    if (!tensor.is_cpu() || tensor.is_complex() ||
        !runtime::only_a_device_is_left(tensor.key_set()))
      return {};
    has_dims |= tensor.dim() > 0;
  }
  Operands operands;
  for (size_t position = 0; position < input_count; ++position) {
    if (!is_tensor(call.arguments[position])) continue;
    const Tensor& tensor = call.tensor(position);
    if (has_dims ? tensor.dim() > 0 : !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      operands.push_back(position);
  }
  return operands;
}

class PaddedElementwise {
 public:
  // `op` is an operator's functional, in-place or `out=` form. `out_form` is always its `out=`
  // form.
  PaddedElementwise(const OperatorHandle& op, const OperatorHandle& out_form)
      : out_form_(out_form),
        kernel_(out_form.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)),
        input_count_(out_form.schema().arguments().size() - 1) {
    if (op.schema().is_mutable()) written_position_ = op == out_form ? input_count_ : 0;
  }

  bool operator()(const Call& call) const {
    const Operands operands = find_operands(call, input_count_);
    if (operands.empty()) return false;
    const c10::ScalarType dtype = call.tensor(operands[0]).scalar_type();
    const Tensor written = written_position_ ? call.tensor(*written_position_) : Tensor();
    if (!c10::isFloatingType(dtype) || (written.defined() && written.scalar_type() != dtype))
      return false;
    for (const size_t position : operands) {
      if (call.tensor(position).scalar_type() != dtype) return false;
    }

    // As in torch's own kernel, this lays out the result, and checks the shapes and any overlap.
    at::TensorIteratorConfig config;
    config.add_owned_output(written).check_all_same_dtype(false).declare_static_dtype_and_device(
        dtype, at::kCPU);
    for (const size_t position : operands) config.add_const_input(call.tensor(position));
    const Tensor result = config.build().output();

    const at::AutoDispatchBelowADInplaceOrView guard;
    if (result.numel() == 0) return false;
    const Tensor dense = result.is_non_overlapping_and_dense()
                             ? result
                             : at::empty(result.sizes(), result.options());
    c10::Stack arguments(call.arguments.begin(), call.arguments.begin() + input_count_);
    // A new result is free to hold the first copy of an operand, which the kernel then overwrites.
    bool dense_is_free = !dense.is_same(written);
    for (const size_t position : operands) {
      if (is_laid_out_as(call.tensor(position), dense)) continue;
      const Tensor copy = dense_is_free
                              ? dense
                              : at::empty_strided(dense.sizes(), dense.strides(), dense.options());
      dense_is_free = false;
      arguments[position] = copy.copy_(call.tensor(position));
    }
    arguments.emplace_back(dense);
    run_flat(call.keys, arguments, operands);
    if (!dense.is_same(result)) result.copy_(dense);
    return call.finish(result);
  }

 private:
  // Runs the kernel on operands and a result (the last argument) that are dense and laid out alike.
  // The first `bulk` elements are processed where they lie, and the remainder through padded
  // copies.
  void run_flat(c10::DispatchKeySet keys, c10::Stack& arguments, const Operands& operands) const {
    constexpr int64_t kElementsWorthACall = 2048;  // Fewer are quicker to copy.
    const Tensor result = arguments.back().toTensor();
    const int64_t count = result.numel(), element_size = result.element_size();
    int64_t bulk = round_down_to_whole_steps(count);
    if (bulk < count && bulk < kElementsWorthACall) bulk = 0;
    if (bulk > 0) {
      c10::Stack flat = arguments;
      for (const size_t position : operands)
        flat[position] = arguments[position].toTensor().as_strided({bulk}, {1});
      flat.back() = result.as_strided({bulk}, {1});
      kernel_.callBoxed(out_form_, keys, &flat);
    }
    if (bulk == count) return;

    const int64_t padded = round_up_to_whole_steps(count - bulk);
    const int64_t bulk_bytes = bulk * element_size, remainder_bytes = (count - bulk) * element_size;
    constexpr int64_t kStackBytes = 1 << 14;
    // `scratch` holds each padded operand and then the padded result. It starts as zeros.
    c10::SmallVector<double, kStackBytes / sizeof(double)> scratch((operands.size() + 1) * padded *
                                                                   element_size / sizeof(double));
    char* next = reinterpret_cast<char*>(scratch.data());
    for (const size_t position : operands) {
      const void* const data = arguments[position].toTensor().const_data_ptr();
      std::memcpy(next, static_cast<const char*>(data) + bulk_bytes, remainder_bytes);
      arguments[position] = at::from_blob(next, {padded}, result.options());
      next += padded * element_size;
    }
    arguments.back() = at::from_blob(next, {padded}, result.options());
    kernel_.callBoxed(out_form_, keys, &arguments);
    std::memcpy(static_cast<char*>(result.mutable_data_ptr()) + bulk_bytes, next, remainder_bytes);
  }

  OperatorHandle out_form_;
  c10::SafeKernelFunction kernel_;  // torch's own CPU kernel of `out_form_`.
  size_t input_count_;
  std::optional<size_t> written_position_;  // The argument that the call writes to, if any.
};

// Some calls are a single rounded operation, which the vector and remainder loops compute alike.
// The predicates below recognize those calls, which are *exempt* from padding.
bool is_number(const c10::IValue& argument, double value) {
  return (argument.isInt() || argument.isDouble()) && argument.toScalar().toDouble() == value;
}
bool alpha_is_one(const Call& call) { return is_number(call.arguments[2], 1); }
bool is_square(const Call& call) { return is_number(call.arguments[1], 2); }
bool has_no_16_bit_floats(const Call& call) {
  return !c10::isReducedFloatingType(call.tensor(0).scalar_type()) &&
         !c10::isReducedFloatingType(call.tensor(1).scalar_type());
}
bool is_real(const Call& call) {
  return std::none_of(call.arguments.begin(), call.arguments.end(), [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_complex();
  });
}

template <bool (*kIsExempt)(const Call&)>
FastPath make_padded(const OperatorHandle& op, const OperatorHandle& out_form) {
  return [run_padded = PaddedElementwise(op, out_form)](const Call& call) {
    return kIsExempt(call) ? call.finish_with_original_kernel() : run_padded(call);
  };
}

const RegisterFastPath kPaddedElementwise[] = {
    {"padded", make_padded<never>},
    {"padded_unless_alpha_is_1", make_padded<alpha_is_one>},
    {"padded_unless_squaring", make_padded<is_square>},
    {"padded_if_16_bit", make_padded<has_no_16_bit_floats>},
    {"padded_if_complex", make_padded<is_real>},
};

}  // namespace
}  // namespace redux::the_switch
