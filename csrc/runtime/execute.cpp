// Runs the steps of one operator call. A step launches a kernel, or calls one of torch's operators
// such as `copy_`. Each of its arguments is a view of one of the call's tensors (its *buffers*), or
// a constant, which is marked by a negative buffer number.
#include "runtime/execute.h"

#include <ATen/core/LegacyTypeDispatch.h>

namespace redux::runtime {
namespace {

// Returns the tensor that an argument describes. Making it directly is quicker than `as_strided`.
at::Tensor view_of(const at::Tensor& buffer, const StepArgument& argument) {
  const auto& [sizes, strides, dtype] = argument.layout;
  const int64_t offset_bytes =
      buffer.storage_offset() * buffer.element_size() + argument.offset_bytes;
  const at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(buffer.storage()), buffer.key_set(),
      c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(
      sizes, strides, offset_bytes / int64_t(c10::elementSize(dtype)));
  return view;
}

void run_torch_op(const Step& step, const Buffers& buffers) {
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  c10::Stack arguments;
  arguments.reserve(step.arguments.size());
  for (const StepArgument& argument : step.arguments) {
    arguments.push_back(argument.buffer < 0 ? argument.constant
                                            : view_of(buffers[argument.buffer], argument));
  }
  // The call gets a copy, so that the views outlive it. For an operator with several `out`
  // tensors, torch 2.11 drops the stack's references to them before it pushes them as the results.
  c10::Stack stack = arguments;
  step.torch_op->callBoxed(stack);
}

// Calls the step's launcher with the address of each argument, and returns whether it succeeded.
bool launch(const Step& step, const Buffers& buffers, void* stream) {
  // A launcher may read up to kMaxBuffers addresses, and takes a null one for an absent tensor.
  c10::SmallVector<void*, kMaxBuffers> addresses(
      std::max<size_t>(kMaxBuffers, step.arguments.size()));
  for (size_t index = 0; index < step.arguments.size(); ++index) {
    const StepArgument& argument = step.arguments[index];
    if (argument.buffer < 0 || !buffers[argument.buffer].defined()) continue;
    void* base = const_cast<void*>(buffers[argument.buffer].const_data_ptr());
    addresses[index] = static_cast<char*>(base) + argument.offset_bytes;
  }
  return step.launcher(step.params, addresses.data(), stream) == nullptr;
}

}  // namespace

bool execute(const std::vector<Step>& steps, const Buffers& buffers, void* stream) {
  for (const Step& step : steps) {
    if (step.torch_op) {
      run_torch_op(step, buffers);
    } else if (!launch(step, buffers, stream)) {
      return false;
    }
  }
  return true;
}

}  // namespace redux::runtime
