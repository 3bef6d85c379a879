// Repeats a planned call without entering Python. Any other call, and any that goes wrong, is left
// to the Python kernel behind it, which plans and reports.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "shortcut/launches.h"

namespace redux::shortcut {
namespace {

using c10::DispatchKey;
using Arguments = c10::ArrayRef<c10::IValue>;
using CurrentStream = int32_t (*)(int32_t device, void** stream);

// Whether nothing (a mode, a subclass, a lazy flag, a derivative) stands before the real kernel.
bool only_a_device_is_left(c10::DispatchKeySet keys, Arguments inputs) {
  const DispatchKey next = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId();
  if (next != DispatchKey::CPU && next != DispatchKey::CUDA) return false;
  const bool has_autograd = keys.has_any(c10::autograd_dispatch_keyset);
  for (const c10::IValue& each : inputs) {
    const at::Tensor& input = each.toTensor();
    // A key has room for no other kind of device.
    if (!input.defined() || !(input.is_cpu() || input.is_cuda())) return false;
    if (!input.has_storage() || input.storage().nbytes() == 0) return false;
    const bool wants_gradient = input.requires_grad() && c10::GradMode::is_enabled();
    if (has_autograd && (wants_gradient || input._fw_grad(0).defined())) return false;
  }
  return true;
}

bool storages_suffice(const Launches& launches, Arguments inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& input = inputs[i].toTensor();
    const int64_t end = input.storage_offset() * input.element_size() + launches.input_bytes[i];
    if (end > int64_t(input.storage().nbytes())) return false;
  }
  return true;
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(std::string op, c10::SafeKernelFunction in_python, CurrentStream current_stream)
      : op_(std::move(op)), in_python_(std::move(in_python)), current_stream_(current_stream) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    at::Tensor result = repeat(keys, torch::jit::last(*stack, count));
    if (!result.defined()) return in_python_.callBoxed(op, keys, stack);
    torch::jit::drop(*stack, count);
    stack->emplace_back(std::move(result));
  }

 private:
  at::Tensor repeat(c10::DispatchKeySet keys, Arguments arguments) const {
    const Arguments inputs = arguments.slice(0, arguments[1].isTensor() ? 2 : 1);
    if (!only_a_device_is_left(keys, inputs)) return {};
    const auto launches = recall(op_, arguments);
    if (!launches || !storages_suffice(*launches, inputs)) return {};

    const at::Tensor& first = inputs[0].toTensor();
    c10::OptionalDeviceGuard guard;
    void* stream = nullptr;
    if (first.is_cuda()) {
      guard.reset_device(first.device());
      if (current_stream_(first.get_device(), &stream) != 0) return {};
    }
    const auto empty = [&](at::IntArrayRef sizes, at::IntArrayRef strides, c10::ScalarType dtype) {
      return at::empty_strided(sizes, strides, at::TensorOptions(first.device()).dtype(dtype));
    };
    at::Tensor result = empty(launches->sizes, launches->strides, launches->dtype), scratch;
    bindings::Buffers buffers{first.const_data_ptr(), nullptr, result.mutable_data_ptr(), nullptr};
    if (inputs.size() > 1) buffers.other = inputs[1].toTensor().const_data_ptr();
    if (launches->scratch_bytes > 0) {
      scratch = empty({launches->scratch_bytes}, {1}, at::kByte);
      buffers.scratch = scratch.mutable_data_ptr();
    }
    for (const std::string& plan : launches->plans) {
      if (!launches->launcher(plan, buffers, stream)) return {};
    }
    return result;
  }

  std::string op_;
  c10::SafeKernelFunction in_python_;
  CurrentStream current_stream_;
};

}  // namespace

void register_kernels(const std::string& op, bool differentiable, void* current_stream) {
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(("redux::" + op).c_str(), "");
  // Never destroyed: that would take the kernels away again.
  static auto* library = new torch::Library(torch::Library::IMPL, "redux", {}, __FILE__, __LINE__);
  // The autograd keys come first, since a device's kernel changes what they would fall back to.
  for (const DispatchKey key :
       {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::CPU, DispatchKey::CUDA}) {
    if (!differentiable && key != DispatchKey::CPU && key != DispatchKey::CUDA) continue;
    auto kernel = std::make_unique<Kernel>(op, handle.getComputedKernelForDispatchKey(key),
                                           reinterpret_cast<CurrentStream>(current_stream));
    library->impl(
        op.c_str(),
        torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

}  // namespace redux::shortcut
