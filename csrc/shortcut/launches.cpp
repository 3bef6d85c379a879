#include "shortcut/launches.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace redux::shortcut {
namespace {

// As many as plans are kept. Calls that come round more slowly would only push each other out.
constexpr size_t kCallsNoted = 2048;

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<const Launches>> launches;
  std::unordered_set<size_t> noted;  // Hashes of keys.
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

void append_argument(std::string& key, const c10::IValue& argument, bool any_shape) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    append(key, int64_t(tensor.scalar_type()));
    append(key, tensor.get_device());
    append(key, tensor.dim());
    if (any_shape) return;
    append(key, reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16);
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

thread_local std::optional<std::string> entered_preference;

const char* preference() {
  if (entered_preference) return entered_preference->c_str();
  const char* variable = std::getenv("REDUX_BACKEND");
  return variable == nullptr ? "" : variable;
}

const std::string& key_of(const std::string& op, Arguments arguments, bool any_shape) {
  static thread_local std::string key;
  key.assign(op).push_back(any_shape);
  for (const c10::IValue& argument : arguments) append_argument(key, argument, any_shape);
  return key.append(preference());
}

std::shared_ptr<const Launches> find(const std::string& key) {
  const std::lock_guard lock(table().mutex);
  const auto found = table().launches.find(key);
  return found == table().launches.end() ? nullptr : found->second;
}

}  // namespace

void set_preference(const char* entered) {
  entered_preference = entered ? std::optional<std::string>(entered) : std::nullopt;
}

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
  return find(key_of(op, arguments, false));
}

std::shared_ptr<const Launches> recall_any_shape(const std::string& op, Arguments arguments) {
  return find(key_of(op, arguments, true));
}

bool came_lately(const std::string& op, Arguments arguments) {
  const size_t hash = std::hash<std::string>()(key_of(op, arguments, false));
  const std::lock_guard lock(table().mutex);
  if (table().noted.count(hash)) return true;
  if (table().noted.size() == kCallsNoted) table().noted.clear();
  table().noted.insert(hash);
  return false;
}

}  // namespace redux::shortcut
