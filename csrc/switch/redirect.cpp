// The fast paths that hand a call of torch's operator on plain floats to one of ours. A fast path
// (fast_path.h) takes an operator's usual calls in C++, and returns false to leave a call to the
// *cover*, the Python function that defines the results.
#include <ATen/Context.h>

#include <cmath>

#include "switch/fast_path.h"

namespace redux::the_switch {
namespace {

// Converts `value`, an argument of torch's operator, in place to the type that our `parameter` has.
// Returns false if our operator does not take the value.
bool convert_argument(const c10::Argument& parameter, c10::IValue& value) {
  const std::string& name = parameter.name();
  // torch may pass an undefined tensor for an absent one, but our plans are remembered under None.
  if (value.isTensor() && !is_tensor(value)) value = c10::IValue();
  // Where torch takes one dim, ours may take a list: `int[1]`.
  if (parameter.N() && value.isInt()) value = c10::List<int64_t>({value.toInt()});
  if (name == "dtype") return value.isNone() || is_float(value.toScalarType());
  // Where torch takes any scalar, ours takes a float.
  const bool is_factor = name == "alpha" || name == "beta";
  if (name != "ord" && !is_factor) return true;
  if (value.isInt()) value = double(value.toInt());
  if (!value.isDouble()) return false;
  return is_factor || value.toDouble() == 1 || value.toDouble() == 2 ||
         value.toDouble() == INFINITY;
}

// Tells whether torch's operator might save a copy of an input for its backward. A program may then
// edit that input before the backward, so the call is left to the cover, which makes a copy too.
using MightSaveACopy = bool (*)(const Call&);

bool needs_gradient(const Call& call) {
  const auto requires_grad = [](const c10::IValue& argument) {
    return argument.isTensor() && argument.toTensor().requires_grad();
  };
  return c10::GradMode::is_enabled() &&
         std::any_of(call.arguments.begin(), call.arguments.end(), requires_grad);
}

// `matmul` and `linear` copy an operand whose batch dims they cannot flatten in a view.
bool product_might_save_a_copy(const Call& call) {
  const Tensor &left = call.tensor(0), &right = call.tensor(1);
  if (left.dim() > 2 && !left.is_contiguous()) return true;
  if (right.dim() <= 2) return false;
  const auto batch_of = [](const Tensor& operand) {
    return operand.sizes().slice(0, std::max<int64_t>(operand.dim() - 2, 0));
  };
  return batch_of(left) != batch_of(right) || (right.dim() > 3 && !right.is_contiguous());
}

// torch's fused `rms_norm` makes its input contiguous. Where torch composes it from other operators
// instead, it copies 16-bit floats to float32.
bool rms_norm_might_save_a_copy(const Call& call) {
  const Tensor& input = call.tensor(0);
  const c10::IValue& weight = call.arguments[2];
  const bool is_composed =
      input.is_cpu() || (weight.isTensor() && weight.toTensor().dtype() != input.dtype());
  return !input.is_contiguous() || (input.element_size() == 2 && is_composed);
}

// Returns the operator that computes the same product or convolution with TF32, or nothing if
// `ours` is neither. This and the next function repeat `operator_for` in
// _operators/products/tf32.py, and `allows_tf32` in _operators/convolution/rules.py.
std::optional<OperatorHandle> find_tf32_operator(const OperatorHandle& ours) {
  const std::string& name = ours.schema().name();
  const std::string stem = name.substr(name.find_first_not_of('_', name.find("::") + 2));
  return c10::Dispatcher::singleton().findSchema({"redux::_tf32_" + stem, ""});
}

bool allows_tf32(const Tensor& factor, at::Float32Op flag = at::Float32Op::MATMUL) {
  return factor.scalar_type() == at::kFloat && factor.is_cuda() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, flag) ==
             at::Float32Precision::TF32;
}

// Returns a fast path that calls `ours` in place of torch's `op`. Parameters are matched by name,
// except that our first one falls back on torch's first. A parameter that torch's operator lacks
// must have a default.
template <MightSaveACopy kMightSaveACopy, at::Float32Op kTf32Flag = at::Float32Op::MATMUL>
FastPath make_redirect(const OperatorHandle& op, const OperatorHandle& ours) {
  // For each of our parameters, its position among torch's.
  std::vector<std::optional<int>> positions;
  for (const c10::Argument& parameter : ours.schema().arguments())
    positions.push_back(op.schema().argumentIndexWithName(parameter.name()));
  positions[0] = positions[0].value_or(0);

  return [ours, with_tf32 = find_tf32_operator(ours), positions](const Call& call) {
    for (const c10::IValue& argument : call.arguments) {
      if (is_tensor(argument) && !is_float(argument.toTensor().scalar_type())) return false;
    }
    if (!call.is_plain() || (needs_gradient(call) && kMightSaveACopy(call))) return false;
    c10::SmallVector<c10::IValue, 5> converted;
    for (const c10::Argument& parameter : ours.schema().arguments()) {
      const std::optional<int> position = positions[converted.size()];
      converted.push_back(position ? call.arguments[*position] : *parameter.default_value());
      if (!convert_argument(parameter, converted.back())) return false;
    }
    const OperatorHandle& target =
        with_tf32 && allows_tf32(converted[0].toTensor(), kTf32Flag) ? *with_tf32 : ours;
    torch::jit::drop(call.stack, call.arguments.size());
    for (c10::IValue& argument : converted) call.stack.push_back(std::move(argument));
    target.callBoxed(call.stack);
    return true;
  };
}

// `sum` or `mean` with `out=`, as torch's losses call them. The arguments are input, dim, keepdim,
// dtype and out.
FastPath make_reduce_into(const OperatorHandle&, const OperatorHandle& ours) {
  return [ours](const Call& call) {
    const Tensor input = call.tensor(0), out = call.tensor(4);
    const c10::IValue &dim = call.arguments[1], &keepdim = call.arguments[2],
                      &dtype = call.arguments[3];
    if (!call.is_plain() || !is_float(input.scalar_type()) || !dtype.isNone() ||
        out.dtype() != input.dtype() || out.device() != input.device())
      return false;
    const Tensor result = call_operator(ours, {input, dim, keepdim, dtype})[0].toTensor();
    return out.sizes() == result.sizes() && call.finish(out.copy_(result));
  };
}

// Takes class indices, with no weights and no smoothing. The arguments are logits, target, weight,
// reduction, ignore_index and label_smoothing.
bool cross_entropy(const Call& call) {
  static const OperatorHandle ours = our_operator("redux::cross_entropy");
  static const char* const kReductionNames[] = {"none", "mean", "sum"};
  Tensor logits = call.tensor(0), target = call.tensor(1);
  const bool has_weight = is_tensor(call.arguments[2]);
  const uint64_t reduction = call.arguments[3].toInt();
  const int64_t ignore_index = call.arguments[4].toInt();
  const bool has_smoothing = call.arguments[5].toDouble() != 0;
  if (!is_float(logits.scalar_type()) || target.scalar_type() != at::kLong ||
      target.dim() != logits.dim() - 1 || has_weight || reduction > 2 || has_smoothing)
    return false;
  if (needs_gradient(call)) {  // torch saves the `log_softmax`, so a program may edit the logits.
    logits = logits.clone();
    target = target.contiguous();
  }
  return call.finish(call_operator(
      ours, {logits, target, ignore_index, kReductionNames[reduction], /*dtype=*/{}})[0]);
}

// Takes a grouped product that has offsets. The arguments are left, right, offsets, bias and dtype.
bool grouped_product(const Call& call) {
  static const OperatorHandle ours = our_operator("redux::_grouped_matmul");
  static const OperatorHandle with_tf32 = *find_tf32_operator(ours);
  const Tensor left = call.tensor(0), right = call.tensor(1);
  const auto is_matrices = [](const Tensor& factor) {
    return is_float(factor.scalar_type()) && (factor.dim() == 2 || factor.dim() == 3);
  };
  if (!is_matrices(left) || !is_matrices(right) || !is_tensor(call.arguments[2]) ||
      is_tensor(call.arguments[3]) || !call.arguments[4].isNone())
    return false;
  return call.finish(
      call_operator(allows_tf32(left) ? with_tf32 : ours, {left, right, call.tensor(2)})[0]);
}

const RegisterFastPath kRedirects[] = {
    {"redirect", make_redirect<never>},
    {"redirect_product", make_redirect<product_might_save_a_copy>},
    {"redirect_rms_norm", make_redirect<rms_norm_might_save_a_copy>},
    {"redirect_convolution", make_redirect<never, at::Float32Op::CONV>},
    {"reduce_into", make_reduce_into},
    {"cross_entropy", cross_entropy},
    {"grouped_product", grouped_product},
};

}  // namespace
}  // namespace redux::the_switch
