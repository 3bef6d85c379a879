// The last step of a sum whose chunks were reduced on several ranks.
#include "common/launcher.h"
#include "cpu/reduce/params.h"

namespace redux::cpu {
namespace {

template <class T>
void fold(const FoldParams& p, const T* __restrict chunks, T* __restrict totals) {
  for (int64_t row = 0; row < p.rows; ++row) totals[row] = chunks[row];
  for (int64_t chunk = 1; chunk < p.chunks; ++chunk) {
    for (int64_t row = 0; row < p.rows; ++row) {
      const T next = chunks[chunk * p.rows + row];
      totals[row] = p.combine == Combine::kMultiply ? totals[row] * next : totals[row] + next;
    }
  }
}

const char* run_fold(const FoldParams& p, void* const* buffers, void*) {
  if (p.element == Scalar::kF64) {
    fold(p, static_cast<const double*>(buffers[0]), static_cast<double*>(buffers[1]));
  } else {
    fold(p, static_cast<const float*>(buffers[0]), static_cast<float*>(buffers[1]));
  }
  return nullptr;
}

const RegisterLauncher launcher("fold", unpacking<FoldParams, run_fold>);

}  // namespace
}  // namespace redux::cpu
