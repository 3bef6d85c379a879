// Adapts a reduction's general plan to a new shape, without entering Python. That plan is a single
// launch of a kernel that takes any sizes and strides, and whose parameters begin with a View of
// the input. A copy of the plan gets the new View, result layout and size of scratch memory.
#include "runtime/any_shape.h"

#include <c10/util/strides.h>

#include "common/view.h"

namespace redux::runtime {
namespace {

// With more elements than this, the general kernel could lose more time to a specialized one than
// planning in Python takes.
constexpr int64_t kMostElements = 1 << 26;

}  // namespace

std::shared_ptr<const Plan> plan_for_a_new_shape(const std::string& op, Arguments arguments) {
  const auto general = find_plan(op, arguments, /*any_shape=*/true);
  if (!general) return nullptr;
  const at::Tensor& input = arguments[0].toTensor();
  if (input.numel() == 0 || input.numel() > kMostElements) return nullptr;

  auto plan = std::make_shared<Plan>(*general);
  std::string& params = plan->steps[0].params;
  Layout& result = plan->results[0];
  result.sizes.clear();

  // Write this input's layout into the kernel's parameters, and work out the result's shape.
  View view;
  std::memcpy(&view, params.data(), sizeof(view));
  // `span` counts the elements from the input's first to its last, gaps included. `length` is the
  // number of elements that are reduced into each result.
  int64_t span = 1, length = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t size = input.size(dim);
    view.sizes[dim] = size;
    view.strides[dim] = input.stride(dim);
    span += (size - 1) * input.stride(dim);
    const bool reduced = view.reduced >> dim & 1;
    if (reduced) length *= size;
    if (!reduced || general->any_shape.keepdim) result.sizes.push_back(reduced ? 1 : size);
  }
  // The norm of a single element is computed differently, so Python must plan that call.
  if (length == 1) return nullptr;
  std::memcpy(params.data(), &view, sizeof(view));
  // `measure` launches nothing. It writes the scratch bytes that the kernel needs into its first
  // buffer, or kCannotTakeView.
  void* const scratch_bytes_out = &plan->scratch_bytes;
  if (general->any_shape.measure(params, &scratch_bytes_out, /*stream=*/nullptr) != nullptr)
    return nullptr;
  if (plan->scratch_bytes == kCannotTakeView || seen_recently(op, arguments)) return nullptr;

  const auto strides = c10::contiguous_strides(result.sizes);
  result.strides.assign(strides.begin(), strides.end());
  plan->inputs[0].span_bytes = span * input.element_size();
  // The autograd node needs the input's sizes, followed by the result's.
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.insert(sizes.end(), result.sizes.begin(), result.sizes.end());
  plan->derivatives.sizes = sizes;
  return plan;
}

}  // namespace redux::runtime
