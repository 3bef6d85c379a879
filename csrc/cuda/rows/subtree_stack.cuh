// The tree down a group of rows that arrive one by one, for the gradients of a norm's parameters.
// Bit k of the number of rows so far says that level k holds a subtree.
#pragma once

#include "cuda/kernel.cuh"

namespace redux::cuda {

constexpr int kStackLevels = 6;  // A group has up to 64 rows.

// Of kCount columns. The lowest levels, which see most of the traffic, are in registers.
template <int kCount, int kInRegisters>
class SubtreeStack {
 public:
  struct alignas(16) Level {
    float column[kCount];
  };
  using Memory = Level[kStackLevels - kInRegisters];

  // Takes the row numbered `step`. After the group's last, returns true with the totals in `terms`.
  REDUX_DEVICE bool push(Level& terms, int step, int group, Memory& memory) {
    // By selects, since a store to one level or another would put them all in memory.
    bool carries = true;
#pragma unroll
    for (int level = 0; level < kInRegisters; ++level) {
      const bool is_held = step >> level & 1;
      if (carries && is_held) add(terms, registers_[level]);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        registers_[level].column[i] = carries ? terms.column[i] : registers_[level].column[i];
      carries &= is_held;
    }
    if (carries) {
      int level = 0;
#pragma unroll 1
      for (; step >> kInRegisters >> level & 1; ++level) add(terms, memory[level]);
      if (step + 1 < group) memory[level] = terms;
    }
    return step + 1 == group;
  }

 private:
  static REDUX_DEVICE void add(Level& to, const Level& from) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to.column[i] += from.column[i];
  }

  Level registers_[kInRegisters] = {};
};

}  // namespace redux::cuda
