// The last step of a sum or a product of floats whose chunks have been reduced already, in pieces
// or on several ranks. It combines each row's chunk totals from left to right, on one thread.
#include "common/launcher.h"
#include "cpu/reduce/loops.h"
#include "cpu/reduce/params.h"

namespace redux::cpu {
namespace {

template <class Acc>
void fold(const FoldParams& params, const Loops& loops, const Acc* totals, void* out) {
  const bool multiplies = params.recipe.combine == Combine::kMultiply;
  for (int64_t row = 0; row < params.rows; ++row, totals += params.chunks) {
    Acc total = totals[0];
    for (int64_t chunk = 1; chunk < params.chunks; ++chunk) {
      total = multiplies ? total * totals[chunk] : total + totals[chunk];
    }
    loops.store(reinterpret_cast<const char*>(&total), 1, out, row, 1, &params.recipe,
                params.length);
  }
}

// The buffers are the chunks' totals and the result.
const char* run_fold(const FoldParams& params, void* const* buffers, void*) {
  const Loops loops = find_loops(params.recipe);
  if (!loops.ordered) return kOutOfDate;
  if (loops.acc_size == sizeof(double)) {
    fold(params, loops, static_cast<const double*>(buffers[0]), buffers[1]);
  } else {
    fold(params, loops, static_cast<const float*>(buffers[0]), buffers[1]);
  }
  return nullptr;
}

const RegisterLauncher launcher("fold", unpacking<FoldParams, run_fold>);

}  // namespace
}  // namespace redux::cpu
