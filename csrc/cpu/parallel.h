// Runs a loop on torch's own thread pool, so that `torch.set_num_threads` applies to it.
#pragma once

#include "common/basics.h"
#include "common/launcher.h"

namespace redux::cpu {

// csrc/bindings/cpu_module.cpp defines these two functions, since only that file links to torch.
// `run_in_parallel` returns whether it succeeded.
int64_t thread_count();
bool run_in_parallel(int64_t count, int64_t grain, void (*work)(int64_t, int64_t, void*),
                     void* context);

// Divides the items [0, count) into ranges, and calls `work(begin, end)` on them in parallel.
// Returns null, or an error message. `elements_per_item` estimates the cost of one item, so that a
// small loop stays on one thread. It must be positive. `work` must not throw.
template <class Work>
const char* parallel_for(int64_t count, int64_t elements_per_item, Work work) {
  constexpr int64_t kElementsWorthAThread = 1 << 15;
  const bool done = run_in_parallel(
      count, ceil_div(kElementsWorthAThread, elements_per_item),
      [](int64_t begin, int64_t end, void* context) { (*static_cast<Work*>(context))(begin, end); },
      &work);
  return done ? nullptr : "torch's thread pool failed";
}

}  // namespace redux::cpu
