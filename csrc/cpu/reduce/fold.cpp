// The last step of a float sum or product whose rows were reduced in pieces, or on several ranks.
// The fixed order (docs/order.md) cuts a row into chunks of 8192 elements, and combines the chunks'
// totals from left to right. This kernel takes those totals and combines ("folds") them, on one
// thread.
#include "common/launcher.h"
#include "cpu/reduce/loops.h"
#include "cpu/reduce/params.h"

namespace redux::cpu {
namespace {

// The buffers are the chunks' totals and the result. Each row must have at least one chunk.
const char* run_fold(const FoldParams& params, void* const* buffers, void* /*stream*/) {
  const Loops loops = find_loops(params.recipe);
  // Python asks only for float sums and products, so anything else means a mismatched library.
  if (!loops.ordered) return kOutOfDate;
  const char* chunk_totals = static_cast<const char*>(buffers[0]);
  for (int64_t row = 0; row < params.rows; ++row, chunk_totals += params.chunks * loops.acc_size) {
    alignas(double) char total[sizeof(double)];
    std::memcpy(total, chunk_totals, loops.acc_size);
    for (int64_t chunk = 1; chunk < params.chunks; ++chunk) {
      loops.merge(chunk_totals + chunk * loops.acc_size, /*count=*/1, total);
    }
    loops.store(total, /*count=*/1, buffers[1], row, /*stride=*/1, &params.recipe, params.length);
  }
  return nullptr;
}

const RegisterLauncher launcher("fold", unpacking<FoldParams, run_fold>);

}  // namespace
}  // namespace redux::cpu
