// Scratch memory for each of torch's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>

#include "cpu/parallel.h"

namespace redux::cpu {

constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

// It starts at a pair of cache lines. Null if there is no memory.
template <class T>
auto allocate(int64_t count) {
  constexpr int64_t kAlignment = 128;
  const int64_t bytes = round_up(std::max<int64_t>(count * sizeof(T), 1), kAlignment);
  return std::unique_ptr<T[], void (*)(void*)>(
      static_cast<T*>(std::aligned_alloc(kAlignment, bytes)), std::free);
}

// As parallel_for, with room for `size` of T in each thread.
template <class T, class Work>
const char* with_room(int64_t count, int64_t elements_each, int64_t size, Work work) {
  std::atomic<bool> out_of_memory{false};
  const char* error = parallel_for(count, elements_each, [&](int64_t begin, int64_t end) {
    const auto room = allocate<T>(size);
    if (!room) return void(out_of_memory = true);
    work(begin, end, room.get());
  });
  return out_of_memory ? kOutOfHostMemory : error;
}

// Calls `work(task, room)` for each task, on whichever thread is free: tasks may differ in length.
template <class T, class Work>
const char* for_each_task(int64_t count, int64_t elements_each, int64_t size, Work work) {
  std::atomic<int64_t> next{0};
  return with_room<T>(count, std::max<int64_t>(elements_each, 1), size,
                      [&](int64_t, int64_t, T* room) {
                        for (int64_t task; (task = next++) < count;) work(task, room);
                      });
}

}  // namespace redux::cpu
