#include "switch/namesakes.h"

#include <c10/core/GradMode.h>

#include <cmath>

namespace redux::runtime {

bool is_float(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat ||
         dtype == at::kDouble;
}

namespace {

// Brings an argument to our schema's type. False if our operator does not take it.
bool translate(const c10::Argument& parameter, c10::IValue& value) {
  const std::string& name = parameter.name();
  if (parameter.N() && value.isInt()) value = c10::List<int64_t>({value.toInt()});
  if (name == "dtype") return value.isNone() || is_float(value.toScalarType());
  const bool is_factor = name == "alpha" || name == "beta";
  if (name != "ord" && !is_factor) return true;
  if (value.isInt()) value = double(value.toInt());
  if (is_factor) return value.isDouble();
  return value.isDouble() &&
         (value.toDouble() == 1 || value.toDouble() == 2 || value.toDouble() == INFINITY);
}

}  // namespace

Namesake::Namesake(const c10::OperatorHandle& torchs, const c10::OperatorHandle& ours)
    : ours_(ours), given_count_(torchs.schema().arguments().size()) {
  for (const c10::Argument& parameter : ours.schema().arguments())
    sources_.push_back(torchs.schema()
                           .argumentIndexWithName(parameter.name())
                           .value_or(sources_.empty() ? 0 : -1));
  const std::string& name = ours.operator_name().name;
  is_product_ = name == "redux::matmul" || name == "redux::linear";
  is_rms_norm_ = name == "redux::rms_norm";
}

// If it does, a program may edit that input before the backward, and Python's cover makes a copy
// too.
bool Namesake::torch_might_save_a_copy(Arguments given) const {
  if (!(is_product_ || is_rms_norm_) || !c10::GradMode::is_enabled()) return false;
  const auto wants_gradient = [](const c10::IValue& each) {
    return each.isTensor() && each.toTensor().requires_grad();
  };
  if (std::none_of(given.begin(), given.end(), wants_gradient)) return false;
  const at::Tensor& first = given[0].toTensor();
  if (is_rms_norm_) {
    const bool has_other_weight =
        given[2].isTensor() && given[2].toTensor().dtype() != first.dtype();
    return !first.is_contiguous() ||
           (first.element_size() == 2 && (first.is_cpu() || has_other_weight));
  }
  const at::Tensor& second = given[1].toTensor();
  if (first.dim() > 2 && !first.is_contiguous()) return true;
  if (second.dim() <= 2) return false;
  const auto batch_of = [](const at::Tensor& each) {
    return each.sizes().slice(0, std::max<int64_t>(each.dim() - 2, 0));
  };
  return batch_of(first) != batch_of(second) || (second.dim() > 3 && !second.is_contiguous());
}

bool Namesake::call(c10::DispatchKeySet keys, c10::Stack* stack) const {
  const Arguments given = torch::jit::last(*stack, given_count_);
  for (const c10::IValue& each : given) {
    if (!each.isTensor() || !each.toTensor().defined()) continue;
    if (!is_float(each.toTensor().scalar_type())) return false;
    keys = keys |
           each.toTensor().key_set();  // With those that torch's operator ignores, such as names.
  }
  if (!only_a_device_is_left(keys.remove(c10::DispatchKey::BackendSelect))) return false;
  if (torch_might_save_a_copy(given)) return false;

  c10::SmallVector<c10::IValue, 5> arguments;
  for (const c10::Argument& parameter : ours_.schema().arguments()) {
    const int source = sources_[arguments.size()];
    arguments.push_back(source < 0 ? *parameter.default_value() : given[source]);
    if (!translate(parameter, arguments.back())) return false;
  }
  torch::jit::drop(*stack, given.size());
  for (c10::IValue& each : arguments) stack->push_back(std::move(each));
  ours_.callBoxed(stack);
  return true;
}

}  // namespace redux::runtime
