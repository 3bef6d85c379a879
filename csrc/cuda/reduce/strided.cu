// Plans and launches the strided kernel. Unlike the others it is planned here, on each call, so
// that it can take a shape that Python has not seen.
#include "common/catalog.h"
#include "common/launcher.h"
#include "cuda/reduce/arguments.cuh"
#include "cuda/reduce/find_kernel.h"
#include "cuda/reduce/strided_plan.h"

namespace redux::cuda {
namespace {

std::optional<StridedPlan> plan_for(const StridedParams& params) {
  const ReducerTraits traits = visit_scalar(params.recipe.element, [&](auto element) {
    return visit_reducer<typename decltype(element)::type>(params.recipe, [](auto tag) {
      using R = typename decltype(tag)::type;
      return ReducerTraits{sizeof(typename R::Element), sizeof(typename R::Acc), R::kOrdered,
                           R::kIndexed};
    });
  });
  return plan_strided(params, traits);
}

const char* measure(const StridedParams& params, void* const* buffers, void*) {
  const auto plan = plan_for(params);
  *static_cast<int64_t*>(buffers[0]) = plan ? plan->scratch_bytes : kCannotTakeView;
  return nullptr;
}

const char* run(const StridedParams& params, void* const* buffers, void* stream) {
  const auto plan = plan_for(params);
  if (!plan) return kOutOfDate;
  ReduceArgs args{plan->common, static_cast<const char*>(buffers[0]), buffers[1], buffers[2]};
  const auto launch_with = [&](auto family, ReduceKernel kernel, const LaunchConfig& config) {
    args.kernel = kernel, args.config = config;
    FamilyArgs<decltype(family)> all{args, family};
    return launch(find_kernel(kernel, args.recipe).function, config, &all, stream);
  };
  const char* error = nullptr;
  if (plan->concurrent_fold) {
    error = launch_with(plan->fold, ReduceKernel::kConcurrentFold, *plan->concurrent_fold);
  }
  if (!error) error = launch_with(plan->tile, plan->common.kernel, plan->common.config);
  if (!error && plan->last_fold) {
    const auto kernel = plan->concurrent_fold ? ReduceKernel::kFoldRest : ReduceKernel::kFold;
    error = launch_with(plan->fold, kernel, *plan->last_fold);
  }
  return error;
}

const RegisterLauncher measurer("measure_view", unpacking<StridedParams, measure>);
const RegisterLauncher launcher("reduce_view", unpacking<StridedParams, run>);

}  // namespace
}  // namespace redux::cuda
