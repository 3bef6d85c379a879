#include "switch/whole_vectors.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include <cstring>
#include <numeric>

namespace redux::runtime {
namespace {

constexpr int64_t kLoopStep = 64;  // Two vectors of AVX-512, in 16-bit floats.
constexpr int64_t kGrain = 32768;  // torch gives a thread no fewer elements.

// If `count` is a multiple of this, each thread's share is whole steps of the loop, whether that
// takes all threads or one for each grain.
int64_t even_step(int64_t count) {
  const int64_t threads = at::get_num_threads();
  return kLoopStep *
         std::lcm(threads, std::clamp<int64_t>((count + kGrain - 1) / kGrain, 1, threads));
}

int64_t even_count_below(int64_t count) {
  while (const int64_t rest = count % even_step(count)) count -= rest;
  return count;
}

int64_t even_count_above(int64_t count) {
  while (const int64_t rest = count % even_step(count)) count += even_step(count) - rest;
  return count;
}

bool is_laid_out_as(const at::Tensor& tensor, const at::Tensor& other) {
  if (tensor.sizes() != other.sizes()) return false;
  return tensor.strides() == other.strides() || (tensor.is_contiguous() && other.is_contiguous());
}

bool equals(const c10::IValue& number, double value) {
  return (number.isInt() || number.isDouble()) && number.toScalar().toDouble() == value;
}

}  // namespace

WholeVectors::WholeVectors(const c10::OperatorHandle& op, const c10::OperatorHandle& with_out)
    : with_out_(with_out),
      kernel_(with_out.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)),
      given_count_(op.schema().arguments().size()),
      written_(op == with_out             ? given_count_ - 1
               : op.schema().is_mutable() ? 0
                                          : -1) {
  const std::string name = c10::toString(with_out.operator_name());
  if (name == "aten::add.out" || name == "aten::sub.out")
    alpha_ = op.schema().argumentIndexWithName("alpha");
  is_division_ = name == "aten::div.out_mode" || name == "aten::floor_divide.out";
  is_power_ = name == "aten::pow.Tensor_Scalar_out";
}

bool WholeVectors::has_one_formula(const c10::Stack& stack) const {
  const Arguments given = torch::jit::last(stack, given_count_);
  const auto is_half = [&](int at) {
    return c10::isReducedFloatingType(given[at].toTensor().scalar_type());
  };
  if (is_division_) return !is_half(0) && !is_half(1);
  return alpha_ ? equals(given[*alpha_], 1) : is_power_ && equals(given[1], 2);
}

bool WholeVectors::call(c10::DispatchKeySet keys, c10::Stack* stack) const {
  const Arguments given = torch::jit::last(*stack, given_count_);
  const size_t input_count = with_out_.schema().arguments().size() - 1;
  bool has_dims = false;
  for (const c10::IValue& each : given) {
    if (each.isComplexDouble()) return false;
    if (!each.isTensor() || !each.toTensor().defined()) continue;
    const at::Tensor& tensor = each.toTensor();
    if (!tensor.is_cpu() || tensor.is_complex() || !only_a_device_is_left(tensor.key_set()))
      return false;
    has_dims |= tensor.dim() > 0;
  }
  // The operands that have an element for each result. The other tensors are single numbers.
  Places operands;
  for (size_t at = 0; at < input_count; ++at) {
    if (!given[at].isTensor() || !given[at].toTensor().defined()) continue;
    const at::Tensor& tensor = given[at].toTensor();
    if (has_dims ? tensor.dim() > 0 : !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      operands.push_back(at);
  }
  if (operands.empty()) return false;
  const c10::ScalarType dtype = given[operands[0]].toTensor().scalar_type();
  const at::Tensor written = written_ < 0 ? at::Tensor() : given[written_].toTensor();
  if (!c10::isFloatingType(dtype) || (written.defined() && written.scalar_type() != dtype))
    return false;
  for (const size_t at : operands) {
    if (given[at].toTensor().scalar_type() != dtype) return false;
  }

  // As in torch's own kernel, this lays out the result, and checks the shapes and any overlap.
  at::TensorIteratorConfig config;
  config.add_owned_output(written).check_all_same_dtype(false).declare_static_dtype_and_device(
      dtype, at::kCPU);
  for (const size_t at : operands) config.add_const_input(given[at].toTensor());
  const at::Tensor result = config.build().output();

  const at::AutoDispatchBelowADInplaceOrView guard;
  if (result.numel() == 0) return false;
  const at::Tensor dense =
      result.is_non_overlapping_and_dense() ? result : at::empty(result.sizes(), result.options());
  c10::Stack arguments(given.begin(), given.begin() + input_count);
  bool is_free = !dense.is_same(written);  // Whether `dense` may hold an operand's copy.
  for (const size_t at : operands) {
    const at::Tensor& operand = given[at].toTensor();
    if (is_laid_out_as(operand, dense)) continue;
    const at::Tensor copy =
        std::exchange(is_free, false)
            ? dense
            : at::empty_strided(dense.sizes(), dense.strides(), dense.options());
    arguments[at] = copy.copy_(operand);
  }
  arguments.emplace_back(dense);
  run_flat(keys, arguments, operands);
  if (!dense.is_same(result)) result.copy_(dense);
  torch::jit::drop(*stack, given_count_);
  stack->emplace_back(result);
  return true;
}

// The operands and the result, which is the last argument, are dense and laid out alike. Most of
// their elements are taken where they lie, and the last few from padded copies.
void WholeVectors::run_flat(c10::DispatchKeySet keys, c10::Stack& arguments,
                            const Places& operands) const {
  const at::Tensor result = arguments.back().toTensor();
  const int64_t count = result.numel(), size = result.element_size();
  constexpr int64_t kWorthACall = 2048;  // Fewer elements are quicker to copy.
  const int64_t even = even_count_below(count),
                in_place = even == count || even >= kWorthACall ? even : 0;
  if (in_place > 0) {
    c10::Stack flat = arguments;
    for (const size_t at : operands)
      flat[at] = arguments[at].toTensor().as_strided({in_place}, {1});
    flat.back() = result.as_strided({in_place}, {1});
    kernel_.callBoxed(with_out_, keys, &flat);
  }
  if (in_place == count) return;
  const int64_t padded = even_count_above(count - in_place), bytes = (count - in_place) * size;
  constexpr int64_t kStackBytes = 1 << 14;
  c10::SmallVector<double, kStackBytes / sizeof(double)> room(  // It starts as zeros.
      (operands.size() + 1) * padded * size / sizeof(double));
  char* next = reinterpret_cast<char*>(room.data());
  for (const size_t at : operands) {
    const char* const from = static_cast<const char*>(arguments[at].toTensor().const_data_ptr());
    std::memcpy(next, from + in_place * size, bytes);
    arguments[at] = at::from_blob(next, {padded}, result.options());
    next += padded * size;
  }
  arguments.back() = at::from_blob(next, {padded}, result.options());
  kernel_.callBoxed(with_out_, keys, &arguments);
  std::memcpy(static_cast<char*>(result.mutable_data_ptr()) + in_place * size, next, bytes);
}

}  // namespace redux::runtime
