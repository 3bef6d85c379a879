// Fast paths, which take the usual calls of some covers without entering Python.
//
// A *cover* is a Python function that stands in for one of torch's operators under `invariant` or
// `override_torch`, to make its bits reproducible (torch_reduce_ops/_runtime/covers.py). Entering
// Python would cost a small call ten times its own time, so a cover may name a fast path. The cover
// defines what the results must be, and gets every call that its fast path declines.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <unordered_map>

#include "runtime/kernel.h"

namespace redux::the_switch {

using at::Tensor;
using c10::OperatorHandle;

// Whether it is one of the four floats that our operators take.
inline bool is_float(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat ||
         dtype == at::kDouble;
}

// Whether an argument is a tensor. An absent optional one may be None, or an undefined tensor.
inline bool is_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

// Returns the dispatch keys of a tensor, or of the tensors in a list.
inline c10::DispatchKeySet keys_of(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().key_set();
  c10::DispatchKeySet keys;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) keys = keys | keys_of(item);
  }
  return keys;
}

inline OperatorHandle our_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Calls an operator through the dispatcher, and returns its results.
inline c10::Stack call_operator(const OperatorHandle& op, c10::Stack arguments) {
  op.callBoxed(&arguments);
  return arguments;
}

// A boxed call of one of torch's operators. The const methods write to `stack`, which is the
// caller's. Finishing the call replaces the arguments there by the results.
struct Call {
  c10::DispatchKeySet keys;
  c10::Stack& stack;
  c10::ArrayRef<c10::IValue> arguments;       // The end of `stack`, until the call is finished.
  c10::function_ref<void()> original_kernel;  // Replaces the arguments by torch's own results.

  const Tensor& tensor(size_t position) const { return arguments[position].toTensor(); }

  void set_argument(size_t position, c10::IValue value) const {
    torch::jit::peek(stack, position, arguments.size()) = std::move(value);
  }

  // Whether all tensors are dense, and no dispatch mode or subclass wants the call. This looks at
  // each tensor's own keys too, since `keys` lacks the keys that torch's operator ignores, such as
  // the one for named tensors.
  bool is_plain() const {
    c10::DispatchKeySet all_keys = keys;
    for (const c10::IValue& argument : arguments) all_keys = all_keys | keys_of(argument);
    return runtime::only_a_device_is_left(all_keys.remove(c10::DispatchKey::BackendSelect));
  }

  // These two end the call. They return true, for the fast path to return in turn.
  bool finish(c10::IValue result) const {
    torch::jit::drop(stack, arguments.size());
    stack.push_back(std::move(result));
    return true;
  }
  bool finish_with_original_kernel() const {
    original_kernel();
    return true;
  }
};

// A predicate that is always false. It is for the fast paths that are templated on a predicate,
// where no call needs special treatment.
inline bool never(const Call&) { return false; }

// Returns true if it has finished the call, and false to leave it to Python.
using FastPath = std::function<bool(const Call&)>;

// Makes the fast path for torch's operator `op`. `target` is the operator that the cover has named
// for it to call, or else `op` again.
using MakeFastPath =
    std::function<FastPath(const OperatorHandle& op, const OperatorHandle& target)>;

inline std::unordered_map<std::string, MakeFastPath>& fast_path_makers() {
  static std::unordered_map<std::string, MakeFastPath> by_name;
  return by_name;
}

// A static object of this type gives a fast path the name by which covers ask for it.
struct RegisterFastPath {
  RegisterFastPath(const char* name, MakeFastPath make) { fast_path_makers()[name] = make; }

  // Registers a function that keeps no state. It gets only the calls for which `is_plain()` holds.
  RegisterFastPath(const char* name, bool (*run)(const Call&)) {
    fast_path_makers()[name] = [run](const OperatorHandle&, const OperatorHandle&) {
      return [run](const Call& call) { return call.is_plain() && run(call); };
    };
  }
};

}  // namespace redux::the_switch
