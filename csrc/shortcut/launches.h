// The calls that Python has planned for a compiled library, by a key of all that the plan depends
// on. torch_reduce_ops/_runtime/shortcut.py writes the same keys.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <string>
#include <vector>

#include "common/launcher.h"

namespace redux::shortcut {

struct Input {
  int64_t argument;    // Its place in the schema.
  int64_t span_bytes;  // That its storage must have from its offset.
};

struct Result {
  std::vector<int64_t> sizes, strides;
  c10::ScalarType dtype;
};

struct Launch {
  Launcher launcher;
  std::string params;
};

struct Launches {
  std::vector<Launch> in_turn;
  int64_t scratch_bytes;
  std::vector<Input> inputs;
  std::vector<Result> results;
};

void remember(const std::string& key, std::shared_ptr<const Launches> launches);

// Unless the key has other launches by now.
void forget(const std::string& key, const Launches* launches);

// Null if this call has not been planned.
std::shared_ptr<const Launches> recall(const std::string& op, c10::ArrayRef<c10::IValue> arguments);

// Puts a kernel in front of the Python ones of `redux::<op>`. `current_stream` is the address of
// aoti_torch_get_current_cuda_stream, or null if torch has no CUDA.
void register_kernels(const std::string& op, bool differentiable, void* current_stream);

}  // namespace redux::shortcut
