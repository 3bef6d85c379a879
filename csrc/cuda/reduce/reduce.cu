#include "common/launcher.h"
#include "cuda/reduce/arguments.cuh"
#include "cuda/reduce/find_kernel.h"

namespace redux::cuda {

FoundKernel find_kernel(ReduceKernel kernel, const Recipe& recipe) {
  return visit_scalar(recipe.element, [&](auto tag) {
    return find_kernel_of<typename decltype(tag)::type>(kernel, recipe);
  });
}

namespace {

const char* launch_reduce(std::string_view params, void* const* buffers, void* stream) {
  FamilyArgs<int64_t[32]> args;  // Room for any family's parameters.
  if (params.size() < sizeof(ReduceParams)) return kOutOfDate;
  const std::string_view family = params.substr(sizeof(ReduceParams));
  std::memcpy(static_cast<ReduceParams*>(&args), params.data(), sizeof(ReduceParams));
  const FoundKernel kernel = find_kernel(args.kernel, args.recipe);
  if (size_t(kernel.argument_bytes) != sizeof(ReduceArgs) + family.size()) return kOutOfDate;
  std::memcpy(args.family, family.data(), family.size());
  args.input = static_cast<const char*>(buffers[0]);
  args.out = buffers[1];
  args.partials = buffers[2];
  return launch(kernel.function, args.config, &args, stream);
}

const RegisterLauncher reduce("reduce", launch_reduce);

}  // namespace
}  // namespace redux::cuda
