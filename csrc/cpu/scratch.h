// Parallel loops in which each of torch's threads has scratch (temporary) memory of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>

#include "cpu/parallel.h"

namespace redux::cpu {

constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

template <class T>
using Allocation = std::unique_ptr<T[], void (*)(void*)>;

// Returns uninitialized memory for `count` elements, or null if the allocation fails. The memory is
// aligned to a pair of cache lines.
template <class T>
Allocation<T> allocate(int64_t count) {
  constexpr int64_t kAlignment = 128;
  const int64_t bytes = round_up(std::max<int64_t>(count * sizeof(T), 1), kAlignment);
  return {static_cast<T*>(std::aligned_alloc(kAlignment, bytes)), std::free};
}

// Like `parallel_for`, but calls `work(begin, end, scratch)`. Each call gets its own `scratch`,
// with `scratch_size` uninitialized elements of T.
template <class T, class Work>
const char* with_scratch(int64_t count, int64_t elements_per_item, int64_t scratch_size,
                         Work work) {
  std::atomic<bool> out_of_memory{false};
  const char* error = parallel_for(count, elements_per_item, [&](int64_t begin, int64_t end) {
    const Allocation<T> scratch = allocate<T>(scratch_size);
    if (!scratch) out_of_memory = true;
    if (scratch) work(begin, end, scratch.get());
  });
  return out_of_memory ? kOutOfHostMemory : error;
}

// Calls `work(task, scratch)` for each task in [0, count), on whichever thread is free. This suits
// tasks that differ in length. The threads ignore the ranges that `parallel_for` gives them, and
// draw tasks from a shared counter. Returns null, or an error message.
template <class T, class Work>
const char* for_each_task(int64_t count, int64_t elements_per_task, int64_t scratch_size,
                          Work work) {
  std::atomic<int64_t> next{0};
  const auto take_tasks = [&](int64_t, int64_t, T* scratch) {
    for (int64_t task = next++; task < count; task = next++) work(task, scratch);
  };
  return with_scratch<T>(count, std::max<int64_t>(elements_per_task, 1), scratch_size, take_tasks);
}

}  // namespace redux::cpu
