// Builds the trees of the fixed order for many groups at once, from values that arrive one at a
// time and mixed with those of other groups.
#pragma once

#include <algorithm>

#include "common/combiners.h"

namespace redux::cpu {

// A group first collects kBatch values, and then reduces them to one subtree. Adding each value to
// the tree at once would take branches that cannot be predicted. The finished subtrees of the
// current chunk wait in a stack, whose level i holds one of 2^i batches.
template <class Combiner, int kBatch = 16>
class OpenTrees {
  using Acc = typename Combiner::Acc;
  static constexpr int kLevels = __builtin_ctz(kChunk / kBatch);

 public:
  static int64_t scratch_bytes(int64_t groups) {
    return groups * ((kBatch + kLevels + 1) * sizeof(Acc) + sizeof(int64_t));
  }

  OpenTrees(char* scratch, int64_t groups)
      : batches_(reinterpret_cast<Acc (*)[kBatch]>(scratch)),
        counts_(reinterpret_cast<int64_t*>(batches_ + groups)),
        stacks_(reinterpret_cast<Acc (*)[kLevels]>(counts_ + groups)),
        chunk_folds_(reinterpret_cast<Acc*>(stacks_ + groups)) {
    std::fill_n(counts_, groups, 0);
    std::fill_n(chunk_folds_, groups, Combiner::identity());
  }

  int64_t count(int64_t group) const { return counts_[group]; }

  // Appends a value to a group.
  REDUX_INLINE void push(int64_t group, Acc value) const {
    const uint64_t position = counts_[group]++;
    batches_[group][position % kBatch] = value;
    if (__builtin_expect(position % kBatch == kBatch - 1, 0)) close_batch(group, position / kBatch);
  }

  // Returns the reduction of all that the group has been given.
  Acc total(int64_t group) const {
    const int64_t count = counts_[group];
    std::fill(batches_[group] + count % kBatch, batches_[group] + kBatch, Combiner::identity());
    Acc value = combine_tree<Combiner>(batches_[group]);
    for (int level = 0; level < kLevels; ++level) {
      if ((count / kBatch >> level) & 1) value = Combiner::combine(stacks_[group][level], value);
    }
    return Combiner::combine(chunk_folds_[group], value);
  }

 private:
  // Pushes a full batch on the stack. Like a carry in binary addition, it merges with each level
  // that is occupied. A carry out of the last level is a complete chunk.
  __attribute__((noinline)) void close_batch(int64_t group, uint64_t earlier_batches) const {
    Acc value = combine_tree<Combiner>(batches_[group]);
    int level = 0;
    for (; level < kLevels && ((earlier_batches >> level) & 1); ++level) {
      value = Combiner::combine(stacks_[group][level], value);
    }
    if (level < kLevels) {
      stacks_[group][level] = value;
    } else {
      chunk_folds_[group] = Combiner::combine(chunk_folds_[group], value);
    }
  }

  Acc (*batches_)[kBatch];
  int64_t* counts_;
  Acc (*stacks_)[kLevels];
  Acc* chunk_folds_;  // Each group's complete chunks, combined from left to right.
};

}  // namespace redux::cpu
