#include "shortcut/namesakes.h"

#include <cmath>

#include "shortcut/launches.h"

namespace redux::shortcut {
namespace {

bool is_float(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat ||
         dtype == at::kDouble;
}

// Brings an argument to our schema's type. False if our operator does not take it.
bool translate(const c10::Argument& parameter, c10::IValue& value) {
  const std::string& name = parameter.name();
  if (parameter.N() && value.isInt()) value = c10::List<int64_t>({value.toInt()});
  if (name == "dtype") return value.isNone() || is_float(value.toScalarType());
  if (name != "ord") return true;
  if (value.isInt()) value = double(value.toInt());
  return value.isDouble() &&
         (value.toDouble() == 1 || value.toDouble() == 2 || value.toDouble() == INFINITY);
}

}  // namespace

bool call_namesake(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const Arguments given = torch::jit::last(*stack, op.schema().arguments().size());
  for (const c10::IValue& each : given) {
    if (!each.isTensor() || !each.toTensor().defined()) continue;
    if (!is_float(each.toTensor().scalar_type())) return false;
    keys =
        keys | each.toTensor().key_set();  // With those that `op` ignores, such as that of names.
  }
  if (!only_a_device_is_left(keys.remove(c10::DispatchKey::BackendSelect))) return false;

  const std::string& theirs = op.operator_name().name;
  const std::string name =
      "redux::" +
      (theirs == "aten::linalg_vector_norm" ? "vector_norm" : theirs.substr(theirs.rfind(':') + 1));
  const auto ours = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  c10::SmallVector<c10::IValue, 5> arguments;
  for (const c10::Argument& parameter : ours.schema().arguments()) {
    const auto place = arguments.empty() ? 0 : op.schema().argumentIndexWithName(parameter.name());
    arguments.push_back(place ? given[*place] : *parameter.default_value());
    if (!translate(parameter, arguments.back())) return false;
  }
  torch::jit::drop(*stack, given.size());
  for (c10::IValue& each : arguments) stack->push_back(std::move(each));
  ours.callBoxed(stack);
  return true;
}

}  // namespace redux::shortcut
