// Repeats a planned call without entering Python. Any other call, and any that goes wrong, is left
// to the Python kernel behind it, which plans and reports.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "shortcut/any_shape.h"
#include "shortcut/backward.h"
#include "shortcut/launches.h"

namespace redux::shortcut {
namespace {

using c10::DispatchKey;
using CurrentStream = int32_t (*)(int32_t device, void** stream);

enum class Way { kInPython, kPlain, kWithBackward };

Way way_of(c10::DispatchKeySet keys, Arguments arguments) {
  if (!only_a_device_is_left(keys)) return Way::kInPython;
  const bool has_autograd = keys.has_any(c10::autograd_dispatch_keyset);
  bool wants_gradient = false;
  for (const c10::IValue& each : arguments) {
    if (!each.isTensor()) continue;
    const at::Tensor& input = each.toTensor();
    // A key has room for no other kind of device.
    if (!input.defined() || !(input.is_cpu() || input.is_cuda())) return Way::kInPython;
    if (!input.has_storage() || input.storage().nbytes() == 0) return Way::kInPython;
    if (has_autograd && input._fw_grad(0).defined()) return Way::kInPython;
    wants_gradient |= has_autograd && input.requires_grad() && c10::GradMode::is_enabled();
  }
  if (!wants_gradient) return Way::kPlain;
  // torch.func refuses a node of C++.
  const bool transformed =
      c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode);
  return transformed ? Way::kInPython : Way::kWithBackward;
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(std::string op, c10::SafeKernelFunction in_python, CurrentStream current_stream)
      : op_(std::move(op)), in_python_(std::move(in_python)), current_stream_(current_stream) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    std::vector<at::Tensor> results;
    if (!repeat(keys, torch::jit::last(*stack, count), results)) {
      results.clear();
      return in_python_.callBoxed(op, keys, stack);
    }
    torch::jit::drop(*stack, count);
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
  }

 private:
  bool repeat(c10::DispatchKeySet keys, Arguments arguments,
              std::vector<at::Tensor>& results) const {
    const Way way = way_of(keys, arguments);
    if (way == Way::kInPython) return false;
    auto launches = recall(op_, arguments);
    if (!launches) launches = for_a_new_shape(op_, arguments);
    if (!launches) return false;

    c10::SmallVector<void*, kMaxBuffers> buffers;
    c10::Device device = c10::kCPU;
    for (const auto [argument, span_bytes, _] : launches->inputs) {
      buffers.push_back(nullptr);
      if (arguments[argument].isNone()) continue;
      const at::Tensor& input = arguments[argument].toTensor();
      const int64_t end = input.storage_offset() * input.element_size() + span_bytes;
      if (end > int64_t(input.storage().nbytes())) return false;
      // An operator with no results writes to its first input.
      const bool is_written = launches->results.empty() && buffers.size() == 1;
      buffers.back() =
          is_written ? input.mutable_data_ptr() : const_cast<void*>(input.const_data_ptr());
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
    if (way == Way::kWithBackward)
      results = with_backward(*launches, arguments, std::move(results));
    return true;
  }

  std::string op_;
  c10::SafeKernelFunction in_python_;
  CurrentStream current_stream_;
};

}  // namespace

bool only_a_device_is_left(c10::DispatchKeySet keys) {
  const DispatchKey next = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId();
  return next == DispatchKey::CPU || next == DispatchKey::CUDA;
}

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
