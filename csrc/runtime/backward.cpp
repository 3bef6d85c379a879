// The autograd node of a call that C++ has run without entering Python. Its `saved_data` holds:
//
//   name                the node's name in graphs and profiles
//   call                the call's options as JSON (torch_reduce_ops/_runtime/call_text.py)
//   sizes               the sizes of all inputs and then of all results, in one flat list
//   needed              for each input, whether it requires a gradient
//   saves               whether any tensor was saved
//   broadcast_gradient  only for a plain sum or mean: the flags that `broadcast_gradient` reads
#include "runtime/backward.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <torch/csrc/autograd/custom_function.h>

#include "runtime/kernel.h"

namespace redux::runtime {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Compiled autograd lets a saved number vary between runs of a graph, but not a number in a list.
// So when it takes a node over, each size moves from the list "sizes" to a key of its own.
std::string key_of_size(size_t index) { return "size " + std::to_string(index); }

// Returns the saved sizes as one list, whichever of those two forms they are in.
c10::IValue saved_sizes(AutogradContext& ctx) {
  if (ctx.saved_data.count("sizes")) return ctx.saved_data["sizes"];
  std::vector<c10::SymInt> sizes;
  while (ctx.saved_data.count(key_of_size(sizes.size()))) {
    sizes.push_back(ctx.saved_data[key_of_size(sizes.size())].toSymInt());
  }
  return sizes;
}

// Computes the gradient of a plain sum or mean, with the bits that the operator's Python backward
// gives. Returns an undefined tensor for any other call, and if the gradient needs a graph itself.
at::Tensor broadcast_gradient(AutogradContext& ctx, at::Tensor grad) {
  const auto rule = ctx.saved_data.find("broadcast_gradient");
  const auto sizes = ctx.saved_data.find("sizes");
  if (rule == ctx.saved_data.end() || sizes == ctx.saved_data.end()) return {};
  if (c10::GradMode::is_enabled() || !grad.defined() || !only_a_device_is_left(grad.key_set())) {
    return {};
  }
  // There is a flag per dim of the input, which is set if that dim was reduced. A last flag says
  // whether to divide by the reduced length. So a mean over dim 1 of a matrix has {0, 1, 1}.
  const c10::List<bool> flags = rule->second.toBoolList();
  std::vector<int64_t> shape = sizes->second.toIntVector();
  shape.resize(flags.size() - 1);
  int64_t length = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (!flags[dim]) continue;
    length *= shape[dim];
    if (size_t(grad.dim()) < shape.size()) grad = grad.unsqueeze(dim);
  }
  if (!flags[shape.size()]) return grad.expand(shape);
  // Given a plain number, a GPU would multiply by its reciprocal, so there the divisor is a tensor.
  // That tensor is not 0-d, so that it takes part in type promotion and widens a 16-bit gradient.
  const auto widened_options =
      grad.options().dtype(c10::promoteTypes(grad.scalar_type(), at::kFloat));
  const at::Tensor quotient =
      grad.is_cpu()
          ? grad.div(length)
          : grad.div(at::full(std::vector<int64_t>(grad.dim(), 1), length, widened_options));
  return at::empty(shape, grad.options()).copy_(quotient);
}

// Returns for each input whether this backward wants its gradient. `torch.autograd.grad` may ask
// for only some of those that require one. Compiled autograd calls a copy of the node, and wants
// them all.
c10::List<bool> needed_now(AutogradContext& ctx) {
  c10::List<bool> needed = ctx.saved_data["needed"].toBoolList().copy();
  // The key "sizes" is absent exactly when compiled autograd has taken the node over.
  if (!ctx.saved_data.count("sizes")) return needed;
  for (size_t input = 0; input < needed.size(); ++input) {
    if (needed[input]) needed[input] = ctx.needs_input_grad(input);
  }
  return needed;
}

// The node's backward. It reaches the operator's Python `backward` through `redux::_backward`.
struct Backward {
  static constexpr bool is_traceable = true;  // Compiled autograd may trace this backward.

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (const at::Tensor grad = broadcast_gradient(*ctx, grads[0]); grad.defined())
      return {grad, {}};
    static const auto in_python =
        c10::Dispatcher::singleton().findSchemaOrThrow("redux::_backward", "");
    const auto as_list = [](const variable_list& tensors) {
      c10::List<std::optional<at::Tensor>> list;
      for (const at::Tensor& tensor : tensors) {
        list.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
      }
      return list;
    };
    // A node that saves nothing can be run again, as torch's can.
    const auto saved =
        ctx->saved_data["saves"].toBool() ? ctx->get_saved_variables() : variable_list();
    c10::Stack stack{ctx->saved_data["call"], saved_sizes(*ctx), as_list(saved), as_list(grads),
                     needed_now(*ctx)};
    // This skips the dispatcher's other keys, so that autograd, vmap and modes see the operators
    // that the backward calls, and not `_backward` itself.
    in_python.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
    variable_list input_grads;
    for (const c10::IValue& grad : stack[0].toListRef()) {
      input_grads.push_back(grad.isNone() ? at::Tensor() : grad.toTensor());
    }
    input_grads.emplace_back();  // `AttachNode::forward` also takes `fill`, which has no gradient.
    return input_grads;
  }
};

// Attaches the node to results that are already computed. The function `fill` stores what the
// backward needs in the context, and returns those results.
struct AttachNode : torch::autograd::Function<AttachNode> {
  template <class Fill>
  static variable_list forward(AutogradContext* ctx, at::TensorList, Fill fill) {
    return fill(*ctx);
  }
};

}  // namespace redux::runtime

template <>
struct torch::autograd::CppNode<redux::runtime::AttachNode> : CppNode<redux::runtime::Backward> {
  // Graphs and profiles show the operator's name, as they do for a call through Python.
  std::string name() const override { return ctx_.saved_data.at("name").toStringRef(); }

  void compiled_args(CompiledNodeArgs& args) const override {
    auto& data = const_cast<AutogradContext&>(ctx_).saved_data;
    if (data.count("sizes")) {
      const std::vector<int64_t> sizes = data["sizes"].toIntVector();
      data.erase("sizes");
      for (size_t index = 0; index < sizes.size(); ++index) {
        data[redux::runtime::key_of_size(index)] = sizes[index];
      }
    }
    CppNode<redux::runtime::Backward>::compiled_args(args);
  }
};

namespace redux::runtime {

variable_list with_backward(const Plan& plan, Arguments arguments, variable_list results) {
  const Derivatives& derivatives = plan.derivatives;
  variable_list inputs, saved;
  c10::List<bool> needed;
  int64_t to_save = 0;  // Bit i is set if the schema's argument i must be saved.
  for (const Input& input : plan.inputs) {
    const at::Tensor& tensor = inputs.emplace_back(arguments[input.position].toTensor());
    needed.push_back(tensor.requires_grad());
    if (tensor.requires_grad()) to_save |= input.saved_bits;
  }
  for (const Input& input : plan.inputs) {
    const bool saves = to_save >> input.position & 1;
    saved.push_back(saves ? arguments[input.position].toTensor() : at::Tensor());
  }
  if (derivatives.saves_results) saved.insert(saved.end(), results.begin(), results.end());
  return AttachNode::apply(at::TensorList(inputs), [&](AutogradContext& ctx) {
    ctx.set_materialize_grads(false);
    ctx.saved_data.reserve(6);
    ctx.saved_data["name"] = derivatives.node_name;
    ctx.saved_data["call"] = derivatives.call_text;
    ctx.saved_data["sizes"] = derivatives.sizes;
    if (!derivatives.broadcast_gradient.isNone())
      ctx.saved_data["broadcast_gradient"] = derivatives.broadcast_gradient;
    ctx.saved_data["needed"] = std::move(needed);
    const bool saves = to_save || derivatives.saves_results;
    ctx.saved_data["saves"] = saves;
    if (saves) ctx.save_for_backward(std::move(saved));
    return std::move(results);
  });
}

}  // namespace redux::runtime
