// Reduces many groups at once, from values that arrive one at a time with the groups interleaved.
//
// Each group is reduced in the package's fixed order (docs/order.md). Its values are cut into
// chunks of kChunk = 8192, each chunk is combined as a binary tree, neighbours first, and the
// chunks' totals are combined from left to right. A tree is "open" while more values may still
// arrive.
#pragma once

#include <algorithm>

#include "common/combiners.h"

namespace redux::cpu {

// A group first collects a batch of kBatch values, and then reduces the batch to one node of the
// tree. Adding each value to the tree as it arrives would take branches that cannot be predicted.
// The finished subtrees of the current chunk wait in a stack. Level i holds the total of 2^i
// batches, and is occupied if bit i of the number of full batches is set. For example, with batches
// of 16, 87 values are 5 = 0b101 batches and 7 more values:
//
//   level 2: values 0 to 63      level 0: values 64 to 79      batch: values 80 to 86
//   total = level 2 + (level 0 + batch)
//
// kBatch must be a power of two below kChunk. The object only points into the caller's memory, like
// a span, which is why its const methods can write.
template <class Combiner, int kBatch = 16>
class OpenTrees {
  using Acc = typename Combiner::Acc;
  static constexpr int kLevels = __builtin_ctz(kChunk / kBatch);

 public:
  static int64_t scratch_bytes(int64_t groups) {
    return groups * ((kBatch + kLevels + 1) * sizeof(Acc) + sizeof(int64_t));
  }

  // Starts with every group empty. `scratch` must have `scratch_bytes(groups)` bytes, aligned to 8.
  OpenTrees(char* scratch, int64_t groups)
      : batches_(reinterpret_cast<Acc (*)[kBatch]>(scratch)),
        counts_(reinterpret_cast<int64_t*>(batches_ + groups)),
        stacks_(reinterpret_cast<Acc (*)[kLevels]>(counts_ + groups)),
        chunk_totals_(reinterpret_cast<Acc*>(stacks_ + groups)) {
    std::fill_n(counts_, groups, 0);
    std::fill_n(chunk_totals_, groups, Combiner::identity());
  }

  int64_t count(int64_t group) const { return counts_[group]; }

  // Appends a value to a group.
  REDUX_INLINE void push(int64_t group, Acc value) const {
    const uint64_t position = counts_[group]++;
    batches_[group][position % kBatch] = value;
    if (__builtin_expect(position % kBatch == kBatch - 1, 0)) close_batch(group, position / kBatch);
  }

  // Returns the reduction of all the group's values so far. It pads the unused part of the group's
  // batch with the identity.
  Acc total(int64_t group) const {
    const int64_t count = counts_[group];
    std::fill(batches_[group] + count % kBatch, batches_[group] + kBatch, Combiner::identity());
    Acc value = combine_tree<Combiner>(batches_[group]);
    for (int level = 0; level < kLevels; ++level) {
      if ((count / kBatch >> level) & 1) value = Combiner::combine(stacks_[group][level], value);
    }
    return Combiner::combine(chunk_totals_[group], value);
  }

 private:
  // Pushes a full batch on the stack. Like a carry in binary addition, it merges with each occupied
  // level until it reaches a free one. A carry out of the last level is a complete chunk.
  __attribute__((noinline)) void close_batch(int64_t group, uint64_t earlier_batches) const {
    Acc value = combine_tree<Combiner>(batches_[group]);
    int level = 0;
    for (; level < kLevels && ((earlier_batches >> level) & 1); ++level) {
      value = Combiner::combine(stacks_[group][level], value);
    }
    if (level < kLevels) {
      stacks_[group][level] = value;
    } else {
      chunk_totals_[group] = Combiner::combine(chunk_totals_[group], value);
    }
  }

  Acc (*batches_)[kBatch];
  int64_t* counts_;
  Acc (*stacks_)[kLevels];
  Acc* chunk_totals_;  // Each group's complete chunks, combined from left to right.
};

}  // namespace redux::cpu
