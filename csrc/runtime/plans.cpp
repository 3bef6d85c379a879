// The table of plans, which all threads share. A plan holds the launches and result layouts of one
// operator call. Its key is a string of bytes: the operator's name, a flag for `any_shape`, each
// argument's value or layout, and the user's preference of backends.
#include "runtime/plans.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace redux::runtime {
namespace {

// Python keeps this many plans. Calls that recur less often than that are not worth planning, since
// their plans would only evict each other.
constexpr size_t kMostRecentCalls = 2048;

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> plans;
  std::unordered_set<size_t> recent_calls;  // The key hashes that `seen_recently` has recorded.
};

// The table is never destroyed, since other threads may still call at exit. A fork waits for its
// lock, so that the child does not inherit a lock that nobody will release.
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

// Writes the same bytes as `_key_of_argument` in torch_reduce_ops/_runtime/cpp_runtime.py.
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
    for (const c10::IValue& element : argument.toListRef()) append(key, element.toInt());
  } else if (argument.isString()) {
    append(key, argument.toStringRef().size());
    key.append(argument.toStringRef());
  } else if (argument.isDouble()) {
    const double number = argument.toDouble();
    key.append(reinterpret_cast<const char*>(&number), sizeof(number));
  } else {
    // An int or a bool is written as a list of length 1.
    append(key, 1);
    append(key, argument.isBool() ? argument.toBool() : argument.toInt());
  }
}

thread_local std::optional<std::string> entered_preference;

// Returns the backends that the user has asked for, with `use_backend` or else in the environment.
const char* preference() {
  if (entered_preference) return entered_preference->c_str();
  const char* variable = std::getenv("REDUX_BACKEND");
  return variable == nullptr ? "" : variable;
}

// Returns the call's key. It is valid only until this thread next calls this function.
const std::string& key_of(const std::string& op, Arguments arguments, bool any_shape) {
  static thread_local std::string key;
  key.assign(op).push_back(any_shape);
  for (const c10::IValue& argument : arguments) append_argument(key, argument, any_shape);
  return key.append(preference());
}

}  // namespace

void set_preference(const char* entered) {
  entered_preference = entered ? std::optional<std::string>(entered) : std::nullopt;
}

void remember(const std::string& key, std::shared_ptr<const Plan> plan) {
  const std::lock_guard lock(table().mutex);
  table().plans[key] = std::move(plan);
}

void forget(const std::string& key, const Plan* plan) {
  const std::lock_guard lock(table().mutex);
  const auto found = table().plans.find(key);
  if (found != table().plans.end() && found->second.get() == plan) {
    table().plans.erase(found);
  }
}

std::shared_ptr<const Plan> find_plan(const std::string& op, Arguments arguments, bool any_shape) {
  const std::string& key = key_of(op, arguments, any_shape);
  const std::lock_guard lock(table().mutex);
  const auto found = table().plans.find(key);
  return found == table().plans.end() ? nullptr : found->second;
}

bool seen_recently(const std::string& op, Arguments arguments) {
  const size_t hash = std::hash<std::string>()(key_of(op, arguments, /*any_shape=*/false));
  const std::lock_guard lock(table().mutex);
  if (table().recent_calls.count(hash)) return true;
  if (table().recent_calls.size() == kMostRecentCalls) table().recent_calls.clear();
  table().recent_calls.insert(hash);
  return false;
}

}  // namespace redux::runtime
