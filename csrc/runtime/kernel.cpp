// The dispatcher kernel that runs a call of one of our operators without entering Python. It looks
// up the call's *plan*: the launches and result layouts that Python worked out for an earlier call
// with the same options and layouts. It then allocates the results, and repeats those launches.
//
// A call that has no plan here, or about which anything is in doubt, is left to the Python kernel
// behind this one. That kernel plans it, or raises the error.
#include "runtime/kernel.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include "runtime/any_shape.h"
#include "runtime/backward.h"
#include "runtime/execute.h"

namespace redux::runtime {
namespace {

using c10::DispatchKey;
using CurrentStream = int32_t (*)(int32_t device, void** stream);

enum class Path { kPython, kWithoutAutograd, kWithAutograd };

// Decides whether C++ may take the call, and if so whether it must record an autograd node.
Path choose_path(c10::DispatchKeySet keys, Arguments arguments) {
  if (!only_a_device_is_left(keys)) return Path::kPython;
  const bool has_autograd = keys.has_any(c10::autograd_dispatch_keyset);
  bool wants_gradient = false;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor()) continue;
    const at::Tensor& tensor = argument.toTensor();
    // The key by which a plan is found tells only the CPU and CUDA devices apart.
    if (!tensor.defined() || !(tensor.is_cpu() || tensor.is_cuda())) return Path::kPython;
    if (!tensor.has_storage()) return Path::kPython;
    if (tensor.numel() > 0 && tensor.storage().nbytes() == 0) return Path::kPython;
    if (has_autograd && tensor._fw_grad(/*level=*/0).defined()) return Path::kPython;
    wants_gradient |= has_autograd && tensor.requires_grad() && c10::GradMode::is_enabled();
  }
  if (!wants_gradient) return Path::kWithoutAutograd;
  // torch.func refuses an autograd node that is written in C++.
  const bool is_transformed =
      c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode);
  return is_transformed ? Path::kPython : Path::kWithAutograd;
}

// Appends the caller's tensors to `buffers`. Returns false if one reaches past its storage.
bool gather_inputs(const Plan& plan, Arguments arguments, Buffers& buffers) {
  for (const Input& input : plan.inputs) {
    const at::Tensor& tensor = buffers.emplace_back(arguments[input.position].toTensor());
    if (input.span_bytes == 0) continue;
    const int64_t end = tensor.storage_offset() * tensor.element_size() + input.span_bytes;
    if (end > int64_t(tensor.storage().nbytes())) return false;
  }
  return true;
}

// Whether `out`, the last of the plan's inputs, is certain to pass the checks of
// torch_reduce_ops/_runtime/memory.py.
bool is_safe_to_write(const Plan& plan, const Buffers& buffers, bool elementwise) {
  const at::Tensor& out = buffers.back();
  if (out.is_inference() && !c10::InferenceMode::is_enabled()) return false;
  for (size_t index = 0; index + 1 < buffers.size(); ++index) {
    const at::Tensor& input = buffers[index];
    // `distance` is in bytes. The two are apart if either one ends before the other starts.
    const int64_t distance = reinterpret_cast<intptr_t>(out.const_data_ptr()) -
                             reinterpret_cast<intptr_t>(input.const_data_ptr());
    const bool is_apart =
        distance >= plan.inputs[index].span_bytes || -distance >= plan.inputs.back().span_bytes;
    const bool is_same_view = distance == 0 && input.dtype() == out.dtype() &&
                              input.sizes() == out.sizes() && input.strides() == out.strides();
    if (!is_apart && !(elementwise && is_same_view)) return false;
  }
  return true;
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const c10::OperatorHandle& op, DispatchKey key, std::string name, bool elementwise,
         CurrentStream current_stream)
      : python_kernel_(op.getComputedKernelForDispatchKey(key)),
        name_(std::move(name)),
        takes_out_(op.schema().overload_name() == "out"),
        is_in_place_(op.schema().is_mutable() && !takes_out_),
        elementwise_(elementwise),
        current_stream_(current_stream) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    std::vector<at::Tensor> results;
    if (!repeat(keys, torch::jit::last(*stack, count), results)) {
      results.clear();
      return python_kernel_.callBoxed(op, keys, stack);
    }
    torch::jit::drop(*stack, count);
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
  }

 private:
  // Runs the call's plan, and fills in `results`. Returns false to leave the call to Python.
  bool repeat(c10::DispatchKeySet keys, Arguments arguments,
              std::vector<at::Tensor>& results) const {
    const Path path = choose_path(keys, arguments);
    if (path == Path::kPython || (path == Path::kWithAutograd && takes_out_)) return false;
    // A copy-on-write tensor that will be written moves to its own memory now, before its address
    // goes into the key.
    if (takes_out_) arguments.back().toTensor().mutable_data_ptr();
    if (is_in_place_) arguments.front().toTensor().mutable_data_ptr();

    auto plan = find_plan(name_, arguments, /*any_shape=*/false);
    if (!plan) plan = plan_for_a_new_shape(name_, arguments);
    Buffers buffers;
    if (!plan || !gather_inputs(*plan, arguments, buffers)) return false;
    if (takes_out_) {
      if (!is_safe_to_write(*plan, buffers, elementwise_)) return false;
      if (!buffers.back().is_inference()) buffers.back().unsafeGetTensorImpl()->bump_version();
    }

    c10::OptionalDeviceGuard guard;
    void* stream = nullptr;
    if (plan->device.is_cuda()) {
      guard.reset_device(plan->device);
      if (current_stream_(plan->device.index(), &stream) != 0) return false;
    }
    const at::TensorOptions on_device(plan->device);
    for (const auto& [sizes, strides, dtype] : plan->results) {
      results.push_back(at::empty_strided(sizes, strides, on_device.dtype(dtype)));
      buffers.push_back(results.back());
    }
    at::Tensor& scratch = buffers.emplace_back();
    if (plan->scratch_bytes > 0) {
      scratch = at::empty_strided({plan->scratch_bytes}, {1}, on_device.dtype(at::kByte));
    }
    if (!execute(plan->steps, buffers, stream)) return false;
    if (path == Path::kWithAutograd) results = with_backward(*plan, arguments, std::move(results));
    return true;
  }

  c10::SafeKernelFunction python_kernel_;
  std::string name_;  // With its overload, as in "sum.out".
  bool takes_out_, is_in_place_, elementwise_;
  CurrentStream current_stream_;
};

}  // namespace

bool only_a_device_is_left(c10::DispatchKeySet keys) {
  const DispatchKey next = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId();
  return next == DispatchKey::CPU || next == DispatchKey::CUDA;
}

void register_kernel(const std::string& op, const std::string& overload, bool differentiable,
                     bool elementwise, void* current_stream) {
  const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(("redux::" + op).c_str(), overload.c_str());
  const std::string name = overload.empty() ? op : op + "." + overload;
  // The library is never destroyed, since that would take its kernels away again.
  static auto* library = new torch::Library(torch::Library::IMPL, "redux", {}, __FILE__, __LINE__);
  // The autograd keys come first, since a device's kernel changes what they would fall back to.
  for (const DispatchKey key :
       {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::CPU, DispatchKey::CUDA}) {
    if (!differentiable && key != DispatchKey::CPU && key != DispatchKey::CUDA) continue;
    auto kernel = std::make_unique<Kernel>(handle, key, name, elementwise,
                                           reinterpret_cast<CurrentStream>(current_stream));
    library->impl(
        name.c_str(),
        torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

}  // namespace redux::runtime
