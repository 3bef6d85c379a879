#include "bindings/python.h"
// Python.h must come first.
#include <ATen/ThreadLocalPythonObjects.h>
#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "shortcut/launches.h"

namespace redux::shortcut {
namespace {

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<const Launches>> launches;
};

// Never destroyed, since other threads may still call at exit.
Table& table() {
  static Table* const instance = [] {
    const auto unlock = [] { table().mutex.unlock(); };
    pthread_atfork([] { table().mutex.lock(); }, unlock, unlock);
    return new Table;
  }();
  return *instance;
}

void append(std::string& key, int64_t number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

void append_argument(std::string& key, const c10::IValue& argument) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    append(key, int64_t(tensor.scalar_type()));
    append(key, tensor.get_device());
    append(key, reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16);
    append(key, tensor.dim());
    for (const int64_t size : tensor.sizes()) append(key, size);
    for (const int64_t stride : tensor.strides()) append(key, stride);
  } else if (argument.isNone()) {
    append(key, -1);
  } else if (argument.isList()) {
    append(key, argument.toListRef().size());
    for (const c10::IValue& each : argument.toListRef()) append(key, each.toInt());
  } else if (argument.isString()) {
    append(key, argument.toStringRef().size());
    key.append(argument.toStringRef());
  } else if (argument.isDouble()) {
    const double number = argument.toDouble();
    key.append(reinterpret_cast<const char*>(&number), sizeof(number));
  } else {
    append(key, 1);
    append(key, argument.isBool() ? argument.toBool() : argument.toInt());
  }
}

const char* preference() {
  using Objects = at::impl::ThreadLocalPythonObjects;
  static const std::string kName = "torch_reduce_ops.backend";
  if (Objects::contains(kName)) {
    c10::SafePyObject& held = *Objects::get(kName);
    PyObject* entered = held.ptr(&held.pyinterpreter());
    // It is an ASCII string that this thread keeps alive, so reading it needs no GIL.
    if (entered != Py_None) return PyUnicode_AsUTF8AndSize(entered, nullptr);
  }
  const char* variable = std::getenv("REDUX_BACKEND");
  return variable == nullptr ? "" : variable;
}

}  // namespace

void remember(const std::string& key, std::shared_ptr<const Launches> launches) {
  const std::lock_guard lock(table().mutex);
  table().launches[key] = std::move(launches);
}

void forget(const std::string& key, const Launches* launches) {
  const std::lock_guard lock(table().mutex);
  const auto found = table().launches.find(key);
  if (found != table().launches.end() && found->second.get() == launches) {
    table().launches.erase(found);
  }
}

std::shared_ptr<const Launches> recall(const std::string& op, Arguments arguments) {
  static thread_local std::string key;
  key.assign(op).push_back('\0');
  for (const c10::IValue& argument : arguments) append_argument(key, argument);
  key.append(preference());
  const std::lock_guard lock(table().mutex);
  const auto found = table().launches.find(key);
  return found == table().launches.end() ? nullptr : found->second;
}

}  // namespace redux::shortcut
