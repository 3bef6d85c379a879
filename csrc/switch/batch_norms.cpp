// The fast paths of the covers in _integrations/switch/covers/batch_norms.py, which leave a batch
// norm's usual calls to torch's own kernels.
#include "switch/fast_path.h"

namespace redux::the_switch {
namespace {

// In both forward operators, the input is argument 0 and `training` is argument 5.
bool is_training(const Call& call) { return call.arguments[5].toBool(); }

bool batch_norm(const Call& call) {
  const Tensor& input = call.tensor(0);
  const bool keeps_the_kernel =
      is_training(call) ? input.is_cuda() : input.is_contiguous(input.suggest_memory_format());
  return keeps_the_kernel && call.finish_with_original_kernel();
}

// Evaluation goes to torch's native kernel, which takes the same arguments.
bool cudnn_batch_norm(const Call& call) {
  static const OperatorHandle native = our_operator("aten::native_batch_norm");
  if (is_training(call)) return call.finish_with_original_kernel();
  const Tensor workspace = call.tensor(0).new_empty({0}, at::kByte);
  native.callBoxed(call.stack);
  call.stack.push_back(workspace);
  return true;
}

// The gradient is argument 0, and `train` is argument 7.
bool batch_norm_backward(const Call& call) {
  return call.tensor(0).is_cuda() && call.arguments[7].toBool() &&
         call.finish_with_original_kernel();
}

bool original(const Call& call) { return call.finish_with_original_kernel(); }

const RegisterFastPath kBatchNorms[] = {
    {"batch_norm", batch_norm},
    {"cudnn_batch_norm", cudnn_batch_norm},
    {"batch_norm_backward", batch_norm_backward},
    {"original", original},
};

}  // namespace
}  // namespace redux::the_switch
