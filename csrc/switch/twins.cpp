#include "switch/twins.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <vector>

#include "switch/namesakes.h"
#include "switch/quick_covers.h"
#include "switch/whole_vectors.h"

namespace redux::runtime {
namespace {

using c10::DispatchKey;

// Other threads read a route with no lock, so it is never changed and never freed.
struct Route {
  c10::OperatorHandle op;
  DispatchKey key;
  int layers, native_layers;
  bool only_floats;
  std::optional<c10::OperatorHandle> twin;
  std::optional<c10::SafeKernelFunction> original;  // None at BackendSelect, which calls skip.
  std::optional<Namesake> namesake;
  std::optional<WholeVectors> whole_vectors;
  QuickCover quick_cover = nullptr;

  void pass_on(c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (original) return original->callBoxed(op, keys, stack);
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
  }
};

std::atomic<int> active_layers{0};

// A hash table that only grows, so that it can be read with no lock. Python's lock orders the
// writes.
constexpr size_t kRouteSlots = 1 << 16;
std::atomic<const Route*> routes[kRouteSlots];

// The slot that holds this entry's route, or else the free one that would.
std::atomic<const Route*>& slot_of(const c10::OperatorHandle& op, DispatchKey key) {
  const size_t hash =
      (std::hash<c10::OperatorHandle>()(op) + size_t(key)) * 0x9E3779B97F4A7C15 >> 32;
  for (size_t tried = 0; tried < kRouteSlots; ++tried) {
    std::atomic<const Route*>& slot = routes[(hash + tried) % kRouteSlots];
    const Route* route = slot.load(std::memory_order_acquire);
    if (!route || (route->op == op && route->key == key)) return slot;
  }
  TORCH_CHECK(false, "torch_reduce_ops cannot watch so many operators");
}

bool is_inexact(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

bool holds_floats(const c10::IValue& value) {
  if (value.isTensor())
    return value.toTensor().defined() && is_inexact(value.toTensor().scalar_type());
  return value.isList() &&
         std::any_of(value.toListRef().begin(), value.toListRef().end(), holds_floats);
}

// Whether any tensor has floats, or the call asks for a result that has.
bool has_floats(const c10::OperatorHandle& op, const c10::Stack& stack) {
  const auto& parameters = op.schema().arguments();
  const Arguments given = torch::jit::last(stack, parameters.size());
  for (size_t at = 0; at < given.size(); ++at) {
    if (holds_floats(given[at])) return true;
    if (given[at].isInt() && parameters[at].name() == "dtype" &&
        is_inexact(given[at].toScalarType()))
      return true;
  }
  return false;
}

// It has no functor, and torch's own kernels do not read theirs. So a thread that reads the table
// in the middle of a swap may pair either function with either functor.
template <DispatchKey kKey>
void follow_route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const Route& route = *slot_of(op, kKey).load(std::memory_order_acquire);
  const int active = route.layers & active_layers.load(std::memory_order_relaxed);
  if (!active || (route.only_floats && !has_floats(op, *stack))) return route.pass_on(keys, stack);
  if (active & -active & route.native_layers) {
    if (route.namesake && route.namesake->call(keys, stack)) return;
    if (route.quick_cover &&
        is_plain_call(keys, torch::jit::last(*stack, op.schema().arguments().size())) &&
        route.quick_cover(*stack, [&] { route.pass_on(keys, stack); }))
      return;
    if (route.whole_vectors) {
      if (route.whole_vectors->has_one_formula(*stack)) return route.pass_on(keys, stack);
      if (route.whole_vectors->call(keys, stack)) return;
    }
  }
  route.twin->callBoxedForDispatchKey(kKey, *stack);
}

template <DispatchKey kKey, DispatchKey... kOthers>
torch::CppFunction follower(DispatchKey key) {
  if (key == kKey)
    return torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<follow_route<kKey>>());
  if constexpr (sizeof...(kOthers) > 0) return follower<kOthers...>(key);
  TORCH_CHECK(false, "torch_reduce_ops cannot forward the dispatch key ", key);
}

// The dispatcher warns that a kernel is being overridden.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Our kernel is in the table for as long as the result lives.
std::unique_ptr<torch::Library> register_follower(const Route& route) {
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  const c10::OperatorName& name = route.op.operator_name();
  auto library = std::make_unique<torch::Library>(
      torch::Library::IMPL, std::string(*name.getNamespace()), std::nullopt, __FILE__, __LINE__);
  library->impl(
      c10::toString(name).c_str(),
      follower<DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::FuncTorchBatched,
               DispatchKey::FuncTorchVmapMode, DispatchKey::Python, DispatchKey::BackendSelect,
               DispatchKey::CPU, DispatchKey::CUDA>(route.key));
  return library;
}

// Thousands of routes are at these two keys, and swapping them all would take tens of milliseconds.
// So they stay, and pass calls on. The others are swapped: torch's tracing asks whether an operator
// has a kernel at such a key, and must get its usual answer while the switch is off.
bool stays_registered(DispatchKey key) {
  return key == DispatchKey::BackendSelect || key == DispatchKey::Python;
}

struct Swapped {
  const std::atomic<const Route*>* slot;
  std::unique_ptr<torch::Library> registration;
};

// Never destroyed, since the dispatcher may go first at exit.
auto& swapped = *new std::vector<Swapped>;

void update_registrations() {
  for (auto& [slot, registration] : swapped) {
    const Route& route = *slot->load();
    if (!(route.layers & active_layers)) {
      registration.reset();
    } else if (!registration) {
      registration = register_follower(route);
    }
  }
}

// It need not have a schema any more.
c10::OperatorHandle find_operator(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  const auto found = c10::Dispatcher::singleton().findOp(
      {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
  TORCH_CHECK(found, "there is no operator ", name);
  return *found;
}

}  // namespace

void set_route(const RouteOptions& options) {
  const DispatchKey key = c10::parseDispatchKey(options.dispatch_key);
  const c10::OperatorHandle op = find_operator(options.op);
  std::atomic<const Route*>& slot = slot_of(op, key);
  const Route* const earlier = slot.load();

  auto route = std::make_unique<Route>(
      Route{op, key, options.layers, options.native_layers, options.only_floats});
  if (options.layers) route->twin = find_operator("redux_" + options.op);
  if (earlier) {
    route->original = earlier->original;
  } else if (key != DispatchKey::BackendSelect) {
    route->original = op.getComputedKernelForDispatchKey(key);
  }
  if (!options.namesake.empty()) route->namesake.emplace(op, find_operator(options.namesake));
  if (key != DispatchKey::Python) route->quick_cover = find_quick_cover(options.op);
  if (!options.out_overload.empty())
    route->whole_vectors.emplace(op, find_operator(options.out_overload));
  slot.store(route.release(), std::memory_order_release);

  if (!stays_registered(key)) {
    if (!earlier) swapped.push_back({&slot, nullptr});
    update_registrations();
  } else if (!earlier) {
    register_follower(*slot.load()).release();
  }
}

void switch_layers(int layers) {
  active_layers = layers;
  update_registrations();
}

int64_t count_definitions() {
  struct Counter : c10::OpRegistrationListener {
    std::atomic<int64_t> count{0};
    void onOperatorRegistered(const c10::OperatorHandle&) override { ++count; }
    void onOperatorDeregistered(const c10::OperatorHandle&) override {}
  };
  static const Counter* const counter = [] {
    Counter* const listener = new Counter;
    new auto(
        c10::Dispatcher::singleton().addRegistrationListener(std::unique_ptr<Counter>(listener)));
    return listener;
  }();
  return counter->count;
}

}  // namespace redux::runtime
