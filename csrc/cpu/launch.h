// The CPU backend's interface. Python packs these structs (torch_reduce_ops/_backends/cpu.py).
#pragma once

#include "common/arguments.h"

namespace redux::cpu {

struct ReducePlan {
  Recipe recipe;
  Geometry geometry;
};

struct AddPlan {
  Scalar element;
  AddGeometry geometry;
};

// Over [chunks][rows] of float32 or float64.
struct FoldPlan {
  Scalar element;
  Combine combine;
  int64_t chunks, rows;
};

enum class Status { kDone, kOutOfMemory, kFailed };

Status run_reduce(const ReducePlan& plan, const void* input, void* out);
Status run_fold(const FoldPlan& plan, const void* chunks, void* totals);
Status run_add(const AddPlan& plan, const void* left, const void* right, void* out);

// The bindings supply these two, from torch's thread pool.
int64_t thread_count();
bool run_in_parallel(int64_t count, int64_t grain, void (*work)(int64_t, int64_t, void*),
                     void* context);

// Calls `work(begin, end)` on parts of [0, count). `work` must not throw.
template <class Work>
Status parallel_for(int64_t count, int64_t elements_each, Work work) {
  constexpr int64_t kElementsWorthAThread = 1 << 15;
  const bool done = run_in_parallel(
      count, ceil_div(kElementsWorthAThread, elements_each),
      [](int64_t begin, int64_t end, void* context) { (*static_cast<Work*>(context))(begin, end); },
      &work);
  return done ? Status::kDone : Status::kFailed;
}

}  // namespace redux::cpu
