// The plans that Python has handed to C++, and the table in which a call finds its plan.
//
// A *plan* is all that is needed to repeat an operator call on other tensors with the same layouts:
// its steps (kernel launches and copies), its results' layouts, and the size of the *scratch*
// memory that holds its temporaries. It mirrors a Plan of torch_reduce_ops/_runtime/plans.py. Its
// key in the table holds all that it depends on, and torch_reduce_ops/_runtime/cpp_runtime.py
// writes the same keys.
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

// A step's argument: a view of one of the call's tensors (its *buffers*), or `constant` if `buffer`
// is -1. The buffers are numbered with the inputs first, then the results, and the scratch last.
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

// A tensor that the caller passes, which may be `out`. An absent optional tensor has no Input.
struct Input {
  int64_t position;    // Among the schema's arguments.
  int64_t span_bytes;  // How much of its storage the program uses, from its first element on.
  int64_t saved_bits;  // Bit i is set if its gradient is computed from the schema's argument i.
};

// What an autograd node needs to know of the call.
struct Derivatives {
  c10::IValue node_name;
  c10::IValue call_text, sizes;  // As torch_reduce_ops/_runtime/call_text.py describes the call.
  bool saves_results;
  c10::IValue broadcast_gradient;  // What `Operator.broadcast_gradient` returned.
};

// This is set only in a reduction's general plan, which any_shape.h adapts to new shapes. That plan
// has a single launch, whose parameters begin with a View (common/view.h).
struct AnyShape {
  Launcher measure;  // Writes the scratch bytes that the launch needs into its first buffer.
  bool keepdim;
};

struct Plan {
  std::vector<Step> steps;
  int64_t scratch_bytes;
  c10::Device device;
  std::vector<Input> inputs;
  std::vector<Layout> results;  // The results to allocate. It is empty if the caller passes `out`.
  Derivatives derivatives;
  AnyShape any_shape;
};

// Sets the backends that this thread has named with `use_backend`, which are part of a plan's key.
// Null means that the thread is outside `use_backend`.
void set_preference(const char* entered);

// Puts the plan in the table, in place of any other with this key.
void remember(const std::string& key, std::shared_ptr<const Plan> plan);

// Removes the plan from the table, unless its key has another plan by now.
void forget(const std::string& key, const Plan* plan);

// Returns the call's plan, or null if it has none. With `any_shape`, the key leaves out the
// tensors' sizes, strides and addresses.
std::shared_ptr<const Plan> find_plan(const std::string& op, Arguments arguments, bool any_shape);

// Records this exact call, and returns whether it was recorded already. The record is emptied
// whenever it has reached 2048 different calls.
bool seen_recently(const std::string& op, Arguments arguments);

}  // namespace redux::runtime
