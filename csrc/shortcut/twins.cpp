#include "shortcut/twins.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>

#include "shortcut/namesakes.h"

namespace redux::shortcut {
namespace {

using c10::DispatchKey;

// It has no functor, and torch's own kernels do not read theirs. So a thread that reads the table
// in the middle of a swap may pair either function with either functor.
template <DispatchKey kKey, bool kToNamesake>
void call_twin(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (kToNamesake && call_namesake(op, keys, stack)) return;
  const c10::OperatorName& name = op.operator_name();
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(("redux_" + name.name).c_str(), name.overload_name.c_str())
      .callBoxedForDispatchKey(kKey, *stack);
}

template <DispatchKey kKey, DispatchKey... kOthers>
torch::CppFunction forwarder(DispatchKey key, bool to_namesake) {
  if (key == kKey) {
    using torch::CppFunction;
    return torch::dispatch(key, to_namesake
                                    ? CppFunction::makeFromBoxedFunction<call_twin<kKey, true>>()
                                    : CppFunction::makeFromBoxedFunction<call_twin<kKey, false>>());
  }
  if constexpr (sizeof...(kOthers) > 0) return forwarder<kOthers...>(key, to_namesake);
  TORCH_CHECK(false, "torch_reduce_ops cannot forward the dispatch key ", key);
}

void pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect),
      stack);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void forward_to_twin(const std::string& op, const std::string& dispatch_key, bool forwarded,
                     bool to_namesake) {
  struct Registered {
    std::unique_ptr<torch::Library> lasting, forwarding;
  };
  // Never destroyed, since the dispatcher may go first at exit.
  static auto* entries = new std::map<std::string, Registered>;
  auto& [lasting, forwarding] = (*entries)[op + ' ' + dispatch_key];
  const DispatchKey key = c10::parseDispatchKey(dispatch_key);
  IgnoreWarnings ignore;  // That a kernel is being overridden.
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  const auto registered = [&](torch::CppFunction function) {
    auto library = std::make_unique<torch::Library>(
        torch::Library::IMPL, op.substr(0, op.find(':')), std::nullopt, __FILE__, __LINE__);
    library->impl(op.c_str(), std::move(function));
    return library;
  };
  // Calls skip this key until it has a kernel. One that is on its way there must still find one.
  if (key == DispatchKey::BackendSelect && !lasting) {
    lasting =
        registered(torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<pass_on>()));
  }
  forwarding.reset();
  if (!forwarded) return;
  forwarding = registered(
      forwarder<DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::FuncTorchBatched,
                DispatchKey::FuncTorchVmapMode, DispatchKey::Python, DispatchKey::BackendSelect,
                DispatchKey::CPU, DispatchKey::CUDA>(key, to_namesake));
}

}  // namespace redux::shortcut
