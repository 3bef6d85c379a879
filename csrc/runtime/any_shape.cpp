#include "runtime/any_shape.h"

#include <c10/util/strides.h>

#include "common/view.h"

namespace redux::runtime {
namespace {

// Past this, a general kernel could lose more time than a plan takes.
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
  if (length == 1) return nullptr;  // The norm of one element has another recipe.
  std::memcpy(params.data(), &view, sizeof(view));
  void* const answer = &plan->scratch_bytes;
  if (general->any_shape.measure(params, &answer, nullptr) != nullptr) return nullptr;
  if (plan->scratch_bytes == kCannotTakeView || seen_recently(op, arguments)) return nullptr;

  const auto strides = c10::contiguous_strides(result.sizes);
  result.strides.assign(strides.begin(), strides.end());
  plan->inputs[0].span_bytes = span * input.element_size();
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.insert(sizes.end(), result.sizes.begin(), result.sizes.end());
  plan->derivatives.sizes = sizes;
  return plan;
}

}  // namespace redux::runtime
