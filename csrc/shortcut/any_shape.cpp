#include "shortcut/any_shape.h"

#include <c10/util/strides.h>

#include "common/view.h"

namespace redux::shortcut {
namespace {

// Past this, a general kernel could lose more time than a plan takes.
constexpr int64_t kMostElements = 1 << 26;

}  // namespace

std::shared_ptr<const Launches> for_a_new_shape(const std::string& op, Arguments arguments) {
  const auto general = recall_any_shape(op, arguments);
  if (!general) return nullptr;
  const at::Tensor& input = arguments[0].toTensor();
  if (input.numel() == 0 || input.numel() > kMostElements) return nullptr;

  auto launches = std::make_shared<Launches>(*general);
  std::string& params = launches->in_turn[0].params;
  Result& result = launches->results[0];
  View view;
  std::memcpy(&view, params.data(), sizeof(view));
  int64_t span = 1, length = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t size = view.sizes[dim] = input.size(dim);
    span += (size - 1) * (view.strides[dim] = input.stride(dim));
    const bool reduced = view.reduced >> dim & 1;
    if (reduced) length *= size;
    if (!reduced || general->any_shape.keepdim) result.sizes.push_back(reduced ? 1 : size);
  }
  if (length == 1) return nullptr;  // A norm then has another recipe.
  std::memcpy(params.data(), &view, sizeof(view));
  void* const answer = &launches->scratch_bytes;
  if (general->any_shape.measure(params, &answer, nullptr) != nullptr) return nullptr;
  if (launches->scratch_bytes == kCannotTakeView || came_lately(op, arguments)) return nullptr;

  const auto strides = c10::contiguous_strides(result.sizes);
  result.strides.assign(strides.begin(), strides.end());
  launches->inputs[0].span_bytes = span * input.element_size();
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.insert(sizes.end(), result.sizes.begin(), result.sizes.end());
  launches->derivatives.sizes = sizes;
  return launches;
}

}  // namespace redux::shortcut
