// The fixed order for many groups at once, whose values arrive mixed with each other's.
#pragma once

#include <algorithm>

#include "common/combiners.h"

namespace redux::cpu {

// Leaves are gathered in bunches, since a tree's branches cannot be predicted.
template <class Combiner, int kBunch = 16>
struct OpenTrees {
  using Acc = typename Combiner::Acc;
  static constexpr int kLevels = __builtin_ctz(kChunk / kBunch);
  static constexpr int64_t kBytesEach = (kBunch + kLevels) * sizeof(Acc) + sizeof(int64_t);

  OpenTrees(char* room, int64_t groups)
      : bunches(reinterpret_cast<Acc (*)[kBunch]>(room)),
        counts(reinterpret_cast<int64_t*>(bunches + groups)),
        stacks(reinterpret_cast<Acc (*)[kLevels]>(counts + groups)) {
    std::fill_n(counts, groups, 0);
  }

  REDUX_INLINE void push(int64_t group, Acc value, Acc& chunks) const {
    const uint64_t count = counts[group]++;
    bunches[group][count % kBunch] = value;
    if (__builtin_expect(count % kBunch == kBunch - 1, 0)) close_bunch(group, count, chunks);
  }

  // `count` values came before the bunch's last.
  __attribute__((noinline)) void close_bunch(int64_t group, uint64_t count, Acc& chunks) const {
    Acc value = combine_tree<Combiner>(bunches[group]);
    int level = 0;
    for (; level < kLevels && (count / kBunch >> level & 1); ++level) {
      value = Combiner::combine(stacks[group][level], value);
    }
    (level < kLevels ? stacks[group][level] : chunks) =
        level < kLevels ? value : Combiner::combine(chunks, value);
  }

  Acc total(int64_t group, Acc chunks) const {
    const int64_t count = counts[group];
    std::fill(bunches[group] + count % kBunch, bunches[group] + kBunch, Combiner::identity());
    Acc value = combine_tree<Combiner>(bunches[group]);
    for (int level = 0; level < kLevels; ++level) {
      if (count / kBunch >> level & 1) value = Combiner::combine(stacks[group][level], value);
    }
    return Combiner::combine(chunks, value);
  }

  Acc (*bunches)[kBunch];
  int64_t* counts;
  Acc (*stacks)[kLevels];
};

}  // namespace redux::cpu
