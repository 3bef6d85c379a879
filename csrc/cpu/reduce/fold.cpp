// The last step of a sum whose chunks were reduced already: in pieces, or on several ranks.
#include "common/launcher.h"
#include "cpu/reduce/loops.h"
#include "cpu/reduce/params.h"

namespace redux::cpu {
namespace {

template <class T>
void fold(const FoldParams& p, const Loops& loops, const T* chunks, void* out) {
  for (int64_t row = 0; row < p.rows; ++row, chunks += p.chunks) {
    T total = chunks[0];
    for (int64_t at = 1; at < p.chunks; ++at) {
      total = p.recipe.combine == Combine::kMultiply ? total * chunks[at] : total + chunks[at];
    }
    loops.store(reinterpret_cast<const char*>(&total), 1, out, row, 1, &p.recipe, p.length);
  }
}

const char* run_fold(const FoldParams& p, void* const* buffers, void*) {
  const Loops loops = find_loops(p.recipe);
  if (!loops.ordered) return kOutOfDate;
  if (loops.acc_size == sizeof(double)) {
    fold(p, loops, static_cast<const double*>(buffers[0]), buffers[1]);
  } else {
    fold(p, loops, static_cast<const float*>(buffers[0]), buffers[1]);
  }
  return nullptr;
}

const RegisterLauncher launcher("fold", unpacking<FoldParams, run_fold>);

}  // namespace
}  // namespace redux::cpu
