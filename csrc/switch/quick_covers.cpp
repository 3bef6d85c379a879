#include "switch/quick_covers.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include <unordered_map>

#include "switch/namesakes.h"

namespace redux::runtime {
namespace {

using at::Tensor;

bool return_from(c10::Stack& stack, size_t argument_count, c10::IValue result) {
  torch::jit::drop(stack, argument_count);
  stack.push_back(std::move(result));
  return true;
}

c10::OperatorHandle our_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Returns the operator's results.
c10::Stack call(const c10::OperatorHandle& op, c10::Stack arguments) {
  op.callBoxed(&arguments);
  return arguments;
}

bool is_index_for(const Tensor& index, const Tensor& target) {
  const c10::ScalarType dtype = index.scalar_type();
  return (dtype == at::kLong || dtype == at::kInt) && index.device() == target.device();
}

// Gives each entry of a flat index the values of the last entry that names its place.
Tensor last_values(const Tensor& values, int64_t dim, const Tensor& index, int64_t places) {
  static const auto last_writes = our_operator("redux::_last_writes");
  if (index.numel() <= 1) return values;
  const Tensor last = call(last_writes, {index, 0, places})[0].toTensor();
  bool may_repeat = !last.is_cpu();
  for (int64_t entry = 0; entry < last.numel() && !may_repeat; ++entry)
    may_repeat = last.const_data_ptr<int64_t>()[entry] != entry;
  return may_repeat ? values.index_select(dim, last) : values;
}

bool can_add(const Tensor& target, const Tensor& index, const Tensor& values) {
  return is_float(target.scalar_type()) && values.scalar_type() == target.scalar_type() &&
         is_index_for(index, target) && index.numel() > 0 && target.numel() > 0 &&
         !values.is_alias_of(target) && !index.is_alias_of(target);
}

// `like` is as for redux::_scatter_.
Tensor add_into(Tensor target, const Tensor& index, const Tensor& values, int64_t dim,
                const char* like, double scale = 1) {
  static const auto scatter = our_operator("redux::_scatter_");
  call(scatter, {target, index, values, dim, like, "sum", true, scale});
  return target;
}

// The arguments are the target, the dim, the index and the values, and `index_add`'s alpha.
template <bool kIsIndexAdd, bool kInPlace>
bool scatter_add(c10::Stack& stack, CallTorch) {
  const Arguments given = torch::jit::last(stack, 4 + kIsIndexAdd);
  const Tensor &held = given[0].toTensor(), &index = given[2].toTensor(),
               &values = given[3].toTensor();
  const c10::Scalar alpha = kIsIndexAdd ? given[4].toScalar() : 1;
  if (!can_add(held, index, values) || alpha.isComplex()) return false;
  const Tensor target = kInPlace ? held : held.clone(c10::MemoryFormat::Contiguous);
  const char* const like = kIsIndexAdd ? "index_add" : "scatter";
  return return_from(stack, given.size(),
                     add_into(target, index, values, given[1].toInt(), like, alpha.toDouble()));
}

bool index_copy(c10::Stack& stack, CallTorch call_torch) {
  const Arguments given = torch::jit::last(stack, 4);
  const Tensor &target = given[0].toTensor(), &index = given[2].toTensor(),
               &values = given[3].toTensor();
  const int64_t dim = given[1].toInt(), rank = target.dim();
  if (!is_index_for(index, values) || index.dim() != 1 || values.dim() != rank || dim < -rank ||
      dim >= rank || values.size(dim) != index.numel())
    return false;
  stack.back() = last_values(values, dim, index, target.size(dim));
  call_torch();
  return true;
}

// torch's CPU kernel gives each line to one thread, which writes in order.
bool scatter(c10::Stack& stack, CallTorch call_torch) {
  const Arguments given = torch::jit::last(stack, 4);
  const Tensor& index = given[2].toTensor();
  const int64_t dim = given[1].toInt();
  if (!given[0].toTensor().is_cpu() &&
      (dim < -index.dim() || dim >= index.dim() || index.size(dim) > 1))
    return false;
  call_torch();
  return true;
}

// For masks, for a single value, and for flat indices into neighbouring dims.
bool index_put(c10::Stack& stack, CallTorch call_torch) {
  const Arguments given = torch::jit::last(stack, 5);
  const Tensor &target = given[0].toTensor(), &values = given[2].toTensor();
  const bool accumulates = given[3].toBool();
  c10::SmallVector<Tensor, 4> indices;
  int64_t dim = 0;  // The first that is picked along.
  bool are_masks = true, has_gap = false;
  for (const c10::IValue& each : given[1].toListRef()) {
    if (each.isTensor() && each.toTensor().defined()) {
      indices.push_back(each.toTensor());
      are_masks &= indices.back().scalar_type() == at::kBool;
    } else {
      dim += indices.empty();
      has_gap |= !indices.empty();
    }
  }
  if (!accumulates && (are_masks || values.numel() <= 1)) {
    call_torch();
    return true;
  }

  const auto is_flat = [&](const Tensor& each) {
    return is_index_for(each, target) && each.dim() == 1 && each.sizes() == indices[0].sizes();
  };
  const int64_t end = dim + indices.size();
  if (are_masks || has_gap || end > target.dim() || target.numel() == 0 ||
      values.device() != target.device() || !std::all_of(indices.begin(), indices.end(), is_flat))
    return false;
  c10::DimVector shape(target.sizes());
  shape.erase(shape.begin() + dim + 1, shape.begin() + end);
  shape[dim] = indices[0].numel();
  if (values.sizes() != c10::IntArrayRef(shape)) return false;

  Tensor index = indices[0];
  if (accumulates) {
    return indices.size() == 1 && can_add(target, index, values) &&
           return_from(stack, given.size(), add_into(target, index, values, dim, "index_put"));
  }
  int64_t places = target.size(dim);
  // A negative first index makes the flat one negative too, and both count from the end.
  for (int64_t at = dim + 1; at < end; ++at) {
    index = indices[at - dim].remainder(target.size(at)).add(index.to(at::kLong), target.size(at));
    places *= target.size(at);
  }
  torch::jit::peek(stack, 2, given.size()) = last_values(values, dim, index, places);
  call_torch();
  return true;
}

// For class indices, with no weights and no smoothing.
bool cross_entropy(c10::Stack& stack, CallTorch) {
  static const auto ours = our_operator("redux::cross_entropy");
  const Arguments given = torch::jit::last(stack, 6);
  Tensor input = given[0].toTensor(), target = given[1].toTensor();
  const bool has_weight = given[2].isTensor() && given[2].toTensor().defined();
  const uint64_t reduction = given[3].toInt();
  if (!is_float(input.scalar_type()) || target.scalar_type() != at::kLong ||
      target.dim() != input.dim() - 1 || has_weight || reduction > 2 || given[5].toDouble() != 0)
    return false;
  if (input.requires_grad() && c10::GradMode::is_enabled())
    input = input.clone(), target = target.contiguous();
  const char* const names[] = {"none", "mean", "sum"};
  return return_from(stack, given.size(),
                     call(ours, {input, target, given[4], names[reduction], {}})[0]);
}

// `sum` and `mean` with `out=`, as torch's losses call them.
template <bool kIsMean>
bool sum_into(c10::Stack& stack, CallTorch) {
  static const auto ours = our_operator(kIsMean ? "redux::mean" : "redux::sum");
  const Arguments given = torch::jit::last(stack, 5);
  const Tensor input = given[0].toTensor(), out = given[4].toTensor();
  if (!is_float(input.scalar_type()) || !given[3].isNone() || out.dtype() != input.dtype() ||
      out.device() != input.device())
    return false;
  const Tensor result = call(ours, {input, given[1], given[2], {}})[0].toTensor();
  return out.sizes() == result.sizes() && return_from(stack, given.size(), out.copy_(result));
}

// It is the CPU's kernel of `arange.start_out`.
bool arange(c10::Stack& stack, CallTorch call_torch) {
  const Arguments given = torch::jit::last(stack, 4);
  const Tensor out = given[3].toTensor();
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

c10::DispatchKeySet keys_in(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().key_set();
  c10::DispatchKeySet keys;
  if (value.isList()) {
    for (const c10::IValue& each : value.toListRef()) keys = keys | keys_in(each);
  }
  return keys;
}

}  // namespace

QuickCover find_quick_cover(const std::string& op) {
  static const std::unordered_map<std::string, QuickCover> covers{
      {"aten::_index_put_impl_", index_put},
      {"aten::arange.start_out", arange},
      {"aten::cross_entropy_loss", cross_entropy},
      {"aten::index_add", scatter_add<true, false>},
      {"aten::index_add_", scatter_add<true, true>},
      {"aten::index_copy", index_copy},
      {"aten::index_copy_", index_copy},
      {"aten::mean.out", sum_into<true>},
      {"aten::scatter.src", scatter},
      {"aten::scatter_.src", scatter},
      {"aten::scatter_add", scatter_add<false, false>},
      {"aten::scatter_add_", scatter_add<false, true>},
      {"aten::sum.IntList_out", sum_into<false>},
  };
  const auto found = covers.find(op);
  return found == covers.end() ? nullptr : found->second;
}

bool is_plain_call(c10::DispatchKeySet keys, Arguments arguments) {
  for (const c10::IValue& each : arguments) keys = keys | keys_in(each);
  return only_a_device_is_left(keys.remove(c10::DispatchKey::BackendSelect));
}

}  // namespace redux::runtime
