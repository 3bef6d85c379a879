// torch's thread pool, which the bindings supply.
#pragma once

#include "common/basics.h"
#include "common/launcher.h"

namespace redux::cpu {

int64_t thread_count();
bool run_in_parallel(int64_t count, int64_t grain, void (*work)(int64_t, int64_t, void*),
                     void* context);

// Calls `work(begin, end)` on parts of [0, count). `work` must not throw. Returns null, or an
// error.
template <class Work>
const char* parallel_for(int64_t count, int64_t elements_each, Work work) {
  constexpr int64_t kElementsWorthAThread = 1 << 15;
  const bool done = run_in_parallel(
      count, ceil_div(kElementsWorthAThread, elements_each),
      [](int64_t begin, int64_t end, void* context) { (*static_cast<Work*>(context))(begin, end); },
      &work);
  return done ? nullptr : "torch's thread pool failed";
}

}  // namespace redux::cpu
