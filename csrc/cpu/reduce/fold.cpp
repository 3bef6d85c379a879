// The last step of a sum or a product of floats whose chunks have been reduced already, in pieces
// or on several ranks. It combines each row's chunk totals from left to right, on one thread.
#include "common/launcher.h"
#include "cpu/reduce/loops.h"
#include "cpu/reduce/params.h"

namespace redux::cpu {
namespace {

// The buffers are the chunks' totals and the result.
const char* run_fold(const FoldParams& params, void* const* buffers, void*) {
  const Loops loops = find_loops(params.recipe);
  if (!loops.ordered) return kOutOfDate;
  const char* chunk_totals = static_cast<const char*>(buffers[0]);
  for (int64_t row = 0; row < params.rows; ++row, chunk_totals += params.chunks * loops.acc_size) {
    alignas(double) char total[sizeof(double)];
    std::memcpy(total, chunk_totals, loops.acc_size);
    for (int64_t chunk = 1; chunk < params.chunks; ++chunk) {
      loops.merge(chunk_totals + chunk * loops.acc_size, 1, total);
    }
    loops.store(total, 1, buffers[1], row, 1, &params.recipe, params.length);
  }
  return nullptr;
}

const RegisterLauncher launcher("fold", unpacking<FoldParams, run_fold>);

}  // namespace
}  // namespace redux::cpu
