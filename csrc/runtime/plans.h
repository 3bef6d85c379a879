// The plans that Python has handed to C++, and the table in which a call finds its plan.
//
// A Plan here mirrors one of torch_reduce_ops/_runtime/plans.py. Its key holds all that the plan
// depends on, and torch_reduce_ops/_runtime/cpp_runtime.py writes the same keys.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/launcher.h"

namespace redux::runtime {

using Arguments = c10::ArrayRef<c10::IValue>;

struct Layout {
  std::vector<int64_t> sizes, strides;
  c10::ScalarType dtype;
};

// A step's argument: a view of one of the program's buffers, or else a constant. The buffers are
// numbered with the inputs first, then the results, and the scratch memory last.
struct StepArgument {
  int64_t buffer = -1, offset_bytes = 0;
  Layout layout;
  c10::IValue constant;
};

// Calls `torch_op` if there is one, and otherwise `launcher` with `params`.
struct Step {
  std::optional<c10::OperatorHandle> torch_op;
  Launcher launcher;
  std::string params;
  std::vector<StepArgument> arguments;
};

// A tensor that the caller passes, which may be an `out`. An optional one that is absent has none.
struct Input {
  int64_t position;    // Among the schema's arguments.
  int64_t span_bytes;  // How much of its storage the program uses, from its first element on.
  int64_t saved_bits;  // A bit for the position of each input that its gradient is computed from.
};

// What an autograd node needs to know of the call.
struct Derivatives {
  c10::IValue node_name;
  c10::IValue call_text, sizes;  // As torch_reduce_ops/_runtime/call_text.py describes the call.
  bool saves_results;
  c10::IValue broadcast_gradient;  // What `Operator.broadcast_gradient` returned.
};

// Set in the plan of a reduction for any shape. Its one launch has parameters that begin with a
// View (common/view.h).
struct AnyShape {
  Launcher measure;  // Writes the scratch bytes that the launch needs into its first buffer.
  bool keepdim;
};

struct Plan {
  std::vector<Step> steps;
  int64_t scratch_bytes;
  c10::Device device;
  std::vector<Input> inputs;
  std::vector<Layout> results;  // Those to allocate, so none if the caller passes `out`.
  Derivatives derivatives;
  AnyShape any_shape;
};

// Sets what this thread has entered with `use_backend`. Null means that it has entered nothing.
void set_preference(const char* entered);

void remember(const std::string& key, std::shared_ptr<const Plan> plan);

// Removes the plan from the table, unless its key has another plan by now.
void forget(const std::string& key, const Plan* plan);

// Returns the call's plan, or null if it has none. With `any_shape`, the key leaves out the
// tensors' sizes, strides and addresses.
std::shared_ptr<const Plan> find_plan(const std::string& op, Arguments arguments, bool any_shape);

// Notes this exact call, and returns whether it was among the last thousands that were noted.
bool seen_recently(const std::string& op, Arguments arguments);

}  // namespace redux::runtime
