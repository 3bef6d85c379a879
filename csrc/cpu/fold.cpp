// The last step of a sum whose chunks were reduced on several ranks.
#include "cpu/launch.h"

namespace redux::cpu {
namespace {

template <class T>
void fold(const FoldPlan& plan, const T* __restrict chunks, T* __restrict totals) {
  for (int64_t row = 0; row < plan.rows; ++row) totals[row] = chunks[row];
  for (int64_t chunk = 1; chunk < plan.chunks; ++chunk) {
    for (int64_t row = 0; row < plan.rows; ++row) {
      const T next = chunks[chunk * plan.rows + row];
      totals[row] = plan.combine == Combine::kMultiply ? totals[row] * next : totals[row] + next;
    }
  }
}

}  // namespace

Status run_fold(const FoldPlan& plan, const void* chunks, void* totals) {
  if (plan.element == Scalar::kF64) {
    fold(plan, static_cast<const double*>(chunks), static_cast<double*>(totals));
  } else {
    fold(plan, static_cast<const float*>(chunks), static_cast<float*>(totals));
  }
  return Status::kDone;
}

}  // namespace redux::cpu
