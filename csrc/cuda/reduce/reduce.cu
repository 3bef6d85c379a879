// The host functions that launch reductions. Each launches the kernel of one family, which serves
// one sort of layout. A long row is cut into splits, one per block, whose totals are called
// partials. A second kernel, the fold, then combines those.
//
// - "reduce" takes a launch that Python has planned, and trusts its parameters.
// - "reduce_view" takes raw sizes and strides (common/view.h), and plans the strided kernel.
//
// Their buffers are the input, `out` and scratch memory for the partials. "measure_fold" and
// "measure_view" launch nothing: they write to buffers[0] what the caller must know before it calls
// one of those.
#include "common/catalog.h"
#include "common/launcher.h"
#include "cuda/reduce/arguments.cuh"
#include "cuda/reduce/find_kernel.h"
#include "cuda/reduce/strided_plan.h"

namespace redux::cuda {
namespace {

ReducerTraits traits_of(const Recipe& recipe) {
  return visit_scalar(recipe.element, [&](auto element) {
    return visit_reducer<typename decltype(element)::type>(recipe, [](auto tag) {
      using R = typename decltype(tag)::type;
      return ReducerTraits{sizeof(typename R::Element), sizeof(typename R::Acc), R::kOrdered,
                           R::kIndexed};
    });
  });
}

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

// Launches the kernel that `params` names. `family` holds the bytes of its family's own parameters.
const char* launch_kernel(const ReduceParams& params, std::string_view family, void* const* buffers,
                          void* stream) {
  const CompiledKernel kernel = visit_scalar(params.recipe.element, [&](auto element) {
    return find_kernel_of<typename decltype(element)::type>(params.kernel, params.recipe);
  });
  const int64_t argument_bytes = round_up(sizeof(ReduceArgs) + family.size(), alignof(ReduceArgs));
  if (kernel.argument_bytes != argument_bytes) return kOutOfDate;
  // No family has larger parameters than the strided kernel's.
  FamilyArgs<StridedTile> args{{params, static_cast<char*>(buffers[0]), buffers[1], buffers[2]}};
  std::memcpy(&args.family, family.data(), family.size());
  return launch(kernel.function, params.config, &args, stream);
}

// Launches the kernel that reads the input, with the folds that `fold` asks for around it.
const char* launch_with_folds(ReduceParams params, std::string_view family, const FoldPlan& fold,
                              void* const* buffers, void* stream) {
  const auto launch_fold = [&](ReduceKernel kernel, const LaunchConfig& config) {
    params.kernel = kernel, params.config = config;
    return launch_kernel(params, bytes_of(fold.params), buffers, stream);
  };
  // If the input already holds the partials, there is nothing else to read.
  if (params.kernel == ReduceKernel::kFold) return launch_fold(ReduceKernel::kFold, fold.last);
  if (params.splits.count == 1) return launch_kernel(params, family, buffers, stream);

  ReduceParams read = params;
  read.stores_plainly = false;  // It stores partials.
  if (fold.is_concurrent) {
    if (auto error = launch_fold(ReduceKernel::kConcurrentFold, fold.concurrent)) return error;
    // The reading kernel must run beside the concurrent fold, so it skips its wait. That is safe
    // because the fold lets it start only after waiting for all earlier work, and marking the
    // partials as missing. The extra block is the one that `begin_launch` (kernel.cuh) needs.
    read.config.pdl = Pdl::kNoWait, ++read.config.blocks;
  }
  if (auto error = launch_kernel(read, family, buffers, stream)) return error;
  return launch_fold(fold.is_concurrent ? ReduceKernel::kFoldRest : ReduceKernel::kFold, fold.last);
}

FoldPlan fold_of(const LauncherParams& launcher) {
  const ReduceParams& params = launcher.common;
  return plan_fold(params.rows, params.splits.padded_row_length, params.splits.length,
                   traits_of(params.recipe), launcher.multiprocessors, params.config.pdl);
}

// Takes a LauncherParams, followed by the family's own parameters.
const char* reduce(std::string_view bytes, void* const* buffers, void* stream) {
  LauncherParams launcher;
  if (bytes.size() < sizeof(launcher)) return kOutOfDate;
  std::memcpy(&launcher, bytes.data(), sizeof(launcher));
  const std::string_view family = bytes.substr(sizeof(launcher));
  return launch_with_folds(launcher.common, family, fold_of(launcher), buffers, stream);
}

// Writes two int64_t: the bytes of scratch memory, and whether the fold is concurrent.
const char* measure_fold(const LauncherParams& launcher, void* const* buffers, void* /*stream*/) {
  const FoldPlan fold = fold_of(launcher);
  const int64_t answer[] = {fold.scratch_bytes, fold.is_concurrent};
  std::memcpy(buffers[0], answer, sizeof(answer));
  return nullptr;
}

const char* reduce_view(const StridedParams& params, void* const* buffers, void* stream) {
  const auto plan = plan_strided(params, traits_of(params.recipe));
  if (!plan) return kOutOfDate;
  return launch_with_folds(plan->common, bytes_of(plan->tile), plan->fold, buffers, stream);
}

// Writes one int64_t: the bytes of scratch memory, or kCannotTakeView.
const char* measure_view(const StridedParams& params, void* const* buffers, void* /*stream*/) {
  const auto plan = plan_strided(params, traits_of(params.recipe));
  *static_cast<int64_t*>(buffers[0]) = plan ? plan->fold.scratch_bytes : kCannotTakeView;
  return nullptr;
}

const RegisterLauncher registered[] = {{"reduce", reduce},
                                       {"measure_fold", unpacking<LauncherParams, measure_fold>},
                                       {"reduce_view", unpacking<StridedParams, reduce_view>},
                                       {"measure_view", unpacking<StridedParams, measure_view>}};

}  // namespace
}  // namespace redux::cuda
