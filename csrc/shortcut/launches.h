// The calls that Python has planned for a compiled library, by a key of all that the plan depends
// on. torch_reduce_ops/_runtime/shortcut.py writes the same keys.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <string>
#include <vector>

#include "common/launcher.h"

namespace redux::shortcut {

using Arguments = c10::ArrayRef<c10::IValue>;

struct Input {
  int64_t argument;    // Its place in the schema.
  int64_t span_bytes;  // That its storage must have from its offset.
  int64_t
      gradient_takes;  // A bit for the place of each input to save, if this one wants a gradient.
};

struct Result {
  std::vector<int64_t> sizes, strides;
  c10::ScalarType dtype;
};

struct Launch {
  Launcher launcher;
  std::string params;
};

struct Derivatives {
  c10::IValue node_name, call, sizes;  // The last two describe the arguments to the backward.
  bool saves_results;
  c10::IValue spreads;  // None; or for a sum or a mean, a bool for each dim and one for dividing.
};

// For a reduction's launch whose parameters begin with a View (common/view.h).
struct AnyShape {
  Launcher measure;
  bool keepdim;
};

struct Launches {
  std::vector<Launch> in_turn;
  int64_t scratch_bytes;
  std::vector<Input> inputs;
  std::vector<Result> results;
  Derivatives derivatives;
  AnyShape any_shape;
};

// What this thread has entered with `use_backend`, or null.
void set_preference(const char* entered);

void remember(const std::string& key, std::shared_ptr<const Launches> launches);

// Unless the key has other launches by now.
void forget(const std::string& key, const Launches* launches);

// Null if this call has not been planned.
std::shared_ptr<const Launches> recall(const std::string& op, Arguments arguments);

// The same by a key that leaves out the tensors' sizes, strides and addresses.
std::shared_ptr<const Launches> recall_any_shape(const std::string& op, Arguments arguments);

// Whether this very call has been asked about among the last thousands.
bool came_lately(const std::string& op, Arguments arguments);

// Whether no mode, subclass or lazy flag stands between autograd and a device's kernel.
bool only_a_device_is_left(c10::DispatchKeySet keys);

// Puts a kernel in front of the Python ones of `redux::<op>`. `current_stream` is the address of
// aoti_torch_get_current_cuda_stream, or null if torch has no CUDA.
void register_kernels(const std::string& op, bool differentiable, void* current_stream);

}  // namespace redux::shortcut
