#include "shortcut/backward.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <torch/csrc/autograd/custom_function.h>

namespace redux::shortcut {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Compiled autograd lets a saved number vary, but not one in a list. So for it each has a key.
std::string key_of_size(size_t index) { return "size " + std::to_string(index); }

c10::IValue sizes_in(AutogradContext& ctx) {
  if (ctx.saved_data.count("sizes")) return ctx.saved_data["sizes"];
  std::vector<c10::SymInt> sizes;
  while (ctx.saved_data.count(key_of_size(sizes.size()))) {
    sizes.push_back(ctx.saved_data[key_of_size(sizes.size())].toSymInt());
  }
  return sizes;
}

// As `gradient` in _operators/slopes.py computes it. Undefined where that has more to do.
at::Tensor spread(AutogradContext& ctx, at::Tensor grad) {
  const auto spreads = ctx.saved_data.find("spreads"), sizes = ctx.saved_data.find("sizes");
  if (spreads == ctx.saved_data.end() || sizes == ctx.saved_data.end()) return {};
  if (c10::GradMode::is_enabled() || !grad.defined() || !only_a_device_is_left(grad.key_set())) {
    return {};
  }
  const c10::List<bool> flags = spreads->second.toBoolList();
  std::vector<int64_t> shape = sizes->second.toIntVector();
  shape.resize(flags.size() - 1);
  int64_t length = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (!flags[dim]) continue;
    length *= shape[dim];
    if (size_t(grad.dim()) < shape.size()) grad = grad.unsqueeze(dim);
  }
  if (!flags[shape.size()]) return grad.expand(shape);
  // Given a number, a GPU would multiply by its reciprocal. The divisor's dim lets it widen a
  // 16-bit gradient.
  const auto wide = grad.options().dtype(c10::promoteTypes(grad.scalar_type(), at::kFloat));
  const at::Tensor share =
      grad.is_cpu() ? grad.div(length)
                    : grad.div(at::full(std::vector<int64_t>(grad.dim(), 1), length, wide));
  return at::empty(shape, grad.options()).copy_(share);
}

// For each input, whether this backward wants its gradient. `torch.autograd.grad` may ask for only
// some of those that require one. Compiled autograd calls a copy of the node, and wants them all.
c10::List<bool> needed_now(AutogradContext& ctx) {
  c10::List<bool> needed = ctx.saved_data["needed"].toBoolList().copy();
  if (!ctx.saved_data.count("sizes")) return needed;
  // An input that is absent has no edge in the graph.
  const int64_t present = ctx.saved_data["present"].toInt();
  for (size_t input = 0, edge = 0; input < needed.size(); edge += present >> input++ & 1) {
    if (needed[input]) needed[input] = ctx.needs_input_grad(edge);
  }
  return needed;
}

struct Backward {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (const at::Tensor grad = spread(*ctx, grads[0]); grad.defined()) return {grad, {}};
    static const auto in_python =
        c10::Dispatcher::singleton().findSchemaOrThrow("redux::_backward", "");
    const auto as_list = [](const variable_list& tensors) {
      c10::List<std::optional<at::Tensor>> list;
      for (const at::Tensor& each : tensors) {
        list.push_back(each.defined() ? std::optional(each) : std::nullopt);
      }
      return list;
    };
    // A node that saves nothing can be run again, as torch's can.
    const auto saved =
        ctx->saved_data["saves"].toBool() ? ctx->get_saved_variables() : variable_list();
    c10::Stack stack{ctx->saved_data["call"], sizes_in(*ctx), as_list(saved), as_list(grads),
                     needed_now(*ctx)};
    // Past the dispatcher, so that autograd, vmap and modes see the operators that it calls.
    in_python.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
    variable_list found;
    for (const c10::IValue& each : stack[0].toListRef()) {
      found.push_back(each.isNone() ? at::Tensor() : each.toTensor());
    }
    found.emplace_back();  // For the last argument of `forward`.
    return found;
  }
};

struct Repeated : torch::autograd::Function<Repeated> {
  template <class Fill>
  static variable_list forward(AutogradContext* ctx, at::TensorList, Fill fill) {
    return fill(*ctx);
  }
};

}  // namespace redux::shortcut

template <>
struct torch::autograd::CppNode<redux::shortcut::Repeated> : CppNode<redux::shortcut::Backward> {
  // Graphs and profiles show the operator's name, as they do for a call through Python.
  std::string name() const override { return ctx_.saved_data.at("name").toStringRef(); }

  void compiled_args(CompiledNodeArgs& args) const override {
    auto& data = const_cast<AutogradContext&>(ctx_).saved_data;
    if (data.count("sizes")) {
      const std::vector<int64_t> sizes = data["sizes"].toIntVector();
      data.erase("sizes");
      for (size_t at = 0; at < sizes.size(); ++at)
        data[redux::shortcut::key_of_size(at)] = sizes[at];
    }
    CppNode<redux::shortcut::Backward>::compiled_args(args);
  }
};

namespace redux::shortcut {

variable_list with_backward(const Launches& launches, Arguments arguments, variable_list results) {
  const Derivatives& derivatives = launches.derivatives;
  variable_list inputs, saved;
  c10::List<bool> needed;
  int64_t to_save = 0, present = 0;
  for (const Input& each : launches.inputs) {
    const c10::IValue& input = arguments[each.argument];
    const bool wanted = !input.isNone() && input.toTensor().requires_grad();
    present |= int64_t(!input.isNone()) << needed.size();
    needed.push_back(wanted);
    if (wanted) to_save |= each.gradient_takes;
    if (!input.isNone()) inputs.push_back(input.toTensor());
  }
  for (const Input& each : launches.inputs) {
    const c10::IValue& input = arguments[each.argument];
    const bool saves = (to_save >> each.argument & 1) && !input.isNone();
    saved.push_back(saves ? input.toTensor() : at::Tensor());
  }
  if (derivatives.saves_results) saved.insert(saved.end(), results.begin(), results.end());
  return Repeated::apply(at::TensorList(inputs), [&](AutogradContext& ctx) {
    ctx.set_materialize_grads(false);
    ctx.saved_data.reserve(7);
    ctx.saved_data["name"] = derivatives.node_name;
    ctx.saved_data["call"] = derivatives.call;
    ctx.saved_data["sizes"] = derivatives.sizes;
    if (!derivatives.spreads.isNone()) ctx.saved_data["spreads"] = derivatives.spreads;
    ctx.saved_data["needed"] = std::move(needed);
    ctx.saved_data["present"] = present;
    const bool saves = to_save || derivatives.saves_results;
    ctx.saved_data["saves"] = saves;
    if (saves) ctx.save_for_backward(std::move(saved));
    return std::move(results);
  });
}

}  // namespace redux::shortcut
