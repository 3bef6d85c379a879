// Keeps the routes, and puts the kernel that follows them in the dispatcher.
//
// A *route* says where the calls of one of torch's operators go, at one dispatch key: to torch's
// original kernel, to a Python kernel, or to a C++ *fast path* that stands in for the Python one.
// The Python kernels are registered on a *shadow* operator with the same schema. They come in
// *layers*, one bit each, which are switched on and off. routes.h has the interface.
#include "switch/routes.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <vector>

#include "switch/fast_path.h"

namespace redux::the_switch {
namespace {

using c10::DispatchKey;

// Other threads read a route with no lock, so it is never changed and never freed.
struct Route {
  OperatorHandle op;
  DispatchKey key;
  int layers, fast_path_layer;
  bool only_floats;
  // This is empty at BackendSelect, since calls usually skip that key. `pass_on` then redispatches.
  std::optional<c10::SafeKernelFunction> original_kernel;
  std::optional<OperatorHandle> shadow;
  std::optional<c10::SafeKernelFunction> python_kernel;  // The shadow's, at `key`.
  FastPath fast_path;

  void pass_on(c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (original_kernel) return original_kernel->callBoxed(op, keys, stack);
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
  }
};

std::atomic<int> active_layers{0};

// A hash table with linear probing. Routes are never removed, so it can be read with no lock.
// Python's GIL orders the writes.
constexpr size_t kRouteSlots = 1 << 16;
std::atomic<const Route*> routes[kRouteSlots];

// Returns the slot that holds an entry's route, or else the free one that would.
std::atomic<const Route*>& slot_of(const OperatorHandle& op, DispatchKey key) {
  // Multiplying by 2^64 divided by the golden ratio mixes the low bits into the high ones.
  const size_t hash = (std::hash<OperatorHandle>()(op) + size_t(key)) * 0x9E3779B97F4A7C15 >> 32;
  for (size_t probe = 0; probe < kRouteSlots; ++probe) {
    std::atomic<const Route*>& slot = routes[(hash + probe) % kRouteSlots];
    const Route* route = slot.load(std::memory_order_acquire);
    if (!route || (route->op == op && route->key == key)) return slot;
  }
  TORCH_CHECK(false, "torch_reduce_ops cannot watch so many operators");
}

bool is_float_or_complex(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

bool holds_floats(const c10::IValue& value) {
  if (is_tensor(value)) return is_float_or_complex(value.toTensor().scalar_type());
  return value.isList() &&
         std::any_of(value.toListRef().begin(), value.toListRef().end(), holds_floats);
}

// Whether a call has a float or complex tensor, or asks for such a result.
bool has_floats(const OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::IValue& argument = arguments[position];
    const bool is_dtype = argument.isInt() && op.schema().arguments()[position].name() == "dtype";
    if (is_dtype ? is_float_or_complex(argument.toScalarType()) : holds_floats(argument))
      return true;
  }
  return false;
}

// The kernel of every entry that has a route.
//
// The dispatcher stores a kernel as a function and a functor (its state), and replaces the two
// separately. A thread that reads the dispatcher's table in the middle of a swap may so pair either
// function with either functor. That is safe, because this kernel has no functor, and torch's own
// kernels do not read theirs.
template <DispatchKey kKey>
void follow_route(const OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const Route& route = *slot_of(op, kKey).load(std::memory_order_acquire);
  const int layers = route.layers & active_layers.load(std::memory_order_relaxed);
  if (!layers) return route.pass_on(keys, stack);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (route.only_floats && !has_floats(op, arguments)) return route.pass_on(keys, stack);
  // The lowest active layer runs first, so a fast path applies only if it belongs to that layer.
  const int first_layer = layers & -layers;
  if (first_layer == route.fast_path_layer &&
      route.fast_path({keys, *stack, arguments, [&] { route.pass_on(keys, stack); }}))
    return;
  // Python gets this call's own keys, to pass on to torch's kernel. Dispatching on the shadow would
  // drop those where it has no kernel, such as ADInplaceOrView, which bumps a tensor's version.
  route.python_kernel->callBoxed(*route.shadow, keys, stack);
}

// Returns `follow_route<key>`. The template's arguments list the values that `key` may have.
template <DispatchKey kKey, DispatchKey... kOtherKeys>
torch::CppFunction routing_kernel(DispatchKey key) {
  if (key == kKey)
    return torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<follow_route<kKey>>());
  if constexpr (sizeof...(kOtherKeys) > 0) return routing_kernel<kOtherKeys...>(key);
  TORCH_CHECK(false, "torch_reduce_ops cannot forward the dispatch key ", key);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Puts `follow_route` in the dispatcher's table, for as long as the result lives.
std::unique_ptr<torch::Library> register_route(const Route& route) {
  IgnoreWarnings ignore;  // The dispatcher warns that a kernel is being overridden.
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  const c10::OperatorName& name = route.op.operator_name();
  auto library = std::make_unique<torch::Library>(
      torch::Library::IMPL, std::string(*name.getNamespace()), std::nullopt, __FILE__, __LINE__);
  library->impl(c10::toString(name).c_str(),
                routing_kernel<DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA,
                               DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchVmapMode,
                               DispatchKey::Python, DispatchKey::BackendSelect, DispatchKey::CPU,
                               DispatchKey::CUDA>(route.key));
  return library;
}

// Thousands of routes are at these two keys, and swapping them all would take tens of milliseconds.
// So they stay registered, and pass calls on while no layer is active. Routes at other keys are
// swapped in and out: torch's tracing asks whether an operator has a kernel at such a key, and must
// get its usual answer while no layer is active.
bool stays_registered(DispatchKey key) {
  return key == DispatchKey::BackendSelect || key == DispatchKey::Python;
}

// A route that is in the dispatcher only while one of its layers is active.
struct SwappedRoute {
  const std::atomic<const Route*>* slot;
  std::unique_ptr<torch::Library> registration;
};

// It is never destroyed, since the dispatcher may go first at exit.
auto& swapped_routes = *new std::vector<SwappedRoute>;

// Registers the swapped routes that have an active layer, and unregisters the others.
void update_swapped_routes() {
  for (auto& [slot, registration] : swapped_routes) {
    const Route& route = *slot->load();
    if (!(route.layers & active_layers)) {
      registration.reset();
    } else if (!registration) {
      registration = register_route(route);
    }
  }
}

// Finds an operator by a name such as "aten::sum.out". It need not have a schema any more.
OperatorHandle find_operator(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const auto op = c10::Dispatcher::singleton().findOp({name.substr(0, dot), overload});
  TORCH_CHECK(op, "there is no operator ", name);
  return *op;
}

}  // namespace

void set_route(const RouteOptions& options) {
  const DispatchKey key = c10::parseDispatchKey(options.dispatch_key);
  const OperatorHandle op = find_operator(options.op);
  std::atomic<const Route*>& slot = slot_of(op, key);
  const Route* const previous = slot.load();

  auto route = std::make_unique<Route>(
      Route{op, key, options.layers, options.fast_path_layer, options.only_floats});
  if (previous) {  // The dispatcher may hold `follow_route` by now, and not torch's kernel.
    route->original_kernel = previous->original_kernel;
  } else if (key != DispatchKey::BackendSelect) {
    route->original_kernel = op.getComputedKernelForDispatchKey(key);
  }
  if (options.layers) {
    route->shadow = find_operator("redux_" + options.op);
    route->python_kernel = route->shadow->getComputedKernelForDispatchKey(key);
  }
  if (options.fast_path_layer) {
    const std::string& target = options.fast_path_target;
    const MakeFastPath& make = fast_path_makers().at(options.fast_path);
    route->fast_path = make(op, target.empty() ? op : find_operator(target));
  }
  slot.store(route.release(), std::memory_order_release);

  if (!stays_registered(key)) {
    if (!previous) swapped_routes.push_back({&slot, nullptr});
    update_swapped_routes();
  } else if (!previous) {
    register_route(*slot.load()).release();
  }
}

void activate_layers(int layers) {
  active_layers = layers;
  update_swapped_routes();
}

int64_t count_definitions() {
  struct Counter : c10::OpRegistrationListener {
    std::atomic<int64_t> count{0};
    void onOperatorRegistered(const OperatorHandle&) override { ++count; }
    void onOperatorDeregistered(const OperatorHandle&) override {}
  };
  static const Counter* const counter = [] {
    Counter* const listener = new Counter;
    // The handle would remove the listener when it is destroyed, so it is leaked.
    new auto(
        c10::Dispatcher::singleton().addRegistrationListener(std::unique_ptr<Counter>(listener)));
    return listener;
  }();
  return counter->count;
}

}  // namespace redux::the_switch
