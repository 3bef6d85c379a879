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
bool only_a_device_is_left(c10::DispatchKeySet keys, Arguments arguments) {
  const DispatchKey next = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId();
  if (next != DispatchKey::CPU && next != DispatchKey::CUDA) return false;
  const bool has_autograd = keys.has_any(c10::autograd_dispatch_keyset);
  for (const c10::IValue& each : arguments) {
    if (!each.isTensor()) continue;
    const at::Tensor& input = each.toTensor();
    // A key has room for no other kind of device.
    if (!input.defined() || !(input.is_cpu() || input.is_cuda())) return false;
    if (!input.has_storage() || input.storage().nbytes() == 0) return false;
    const bool wants_gradient = input.requires_grad() && c10::GradMode::is_enabled();
    if (has_autograd && (wants_gradient || input._fw_grad(0).defined())) return false;
  }
  return true;
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(std::string op, c10::SafeKernelFunction in_python, CurrentStream current_stream)
      : op_(std::move(op)), in_python_(std::move(in_python)), current_stream_(current_stream) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    c10::SmallVector<at::Tensor, 4> results;
    if (!repeat(keys, torch::jit::last(*stack, count), results)) {
      results.clear();
      return in_python_.callBoxed(op, keys, stack);
    }
    torch::jit::drop(*stack, count);
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
  }

 private:
  bool repeat(c10::DispatchKeySet keys, Arguments arguments,
              c10::SmallVectorImpl<at::Tensor>& results) const {
    if (!only_a_device_is_left(keys, arguments)) return false;
    const auto launches = recall(op_, arguments);
    if (!launches) return false;

    c10::SmallVector<void*, kMaxBuffers> buffers;
    c10::Device device = c10::kCPU;
    for (const auto [argument, span_bytes] : launches->inputs) {
      buffers.push_back(nullptr);
      if (arguments[argument].isNone()) continue;
      const at::Tensor& input = arguments[argument].toTensor();
      const int64_t end = input.storage_offset() * input.element_size() + span_bytes;
      if (end > int64_t(input.storage().nbytes())) return false;
      buffers.back() = const_cast<void*>(input.const_data_ptr());
      device = input.device();
    }
    c10::OptionalDeviceGuard guard;
    void* stream = nullptr;
    if (device.is_cuda()) {
      guard.reset_device(device);
      if (current_stream_(device.index(), &stream) != 0) return false;
    }
    const at::TensorOptions on_device(device);
    for (const auto& [sizes, strides, dtype] : launches->results) {
      results.push_back(at::empty_strided(sizes, strides, on_device.dtype(dtype)));
      buffers.push_back(results.back().mutable_data_ptr());
    }
    at::Tensor scratch;
    if (launches->scratch_bytes > 0) {
      scratch = at::empty_strided({launches->scratch_bytes}, {1}, on_device.dtype(at::kByte));
    }
    buffers.push_back(scratch.defined() ? scratch.mutable_data_ptr() : nullptr);
    for (const auto& [launcher, params] : launches->in_turn) {
      if (launcher(params, buffers.data(), stream) != nullptr) return false;
    }
    return true;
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
