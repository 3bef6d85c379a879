// Chooses the strided kernel's walk and tile. No choice changes a bit. Tuned on an H100.
#pragma once

#include "cuda/reduce/params.h"
#include "cuda/reduce/strided_tile.h"

namespace redux::cuda {

inline int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }
inline int log2_up(int64_t n) { return n <= 1 ? 0 : 64 - __builtin_clzll(n - 1); }
inline int64_t next_power_of_two(int64_t n) { return int64_t(1) << log2_up(n); }
inline int64_t previous_power_of_two(int64_t n) { return n < 1 ? 1 : next_power_of_two(n + 1) / 2; }

struct ReducerTraits {
  int64_t element_bytes, accumulator_bytes;
  bool ordered, indexed;
};

// StridedTile says what lines, bands, the width and periods are.
struct Tiling {
  ReduceKernel kernel;
  int64_t subtrees, lines;  // In a line, and in a block.
  int64_t band_length;
  int64_t width = 1, period_length = kSubtreeLength;
};

class Tiler {
 public:
  static constexpr int64_t kLanes = 32;

  Tiler(const Collapsed& view, const ReducerTraits& traits, int64_t multiprocessors)
      : view_(view),
        traits_(traits),
        multiprocessors_(multiprocessors),
        rows_(view.kept.elements()),
        length_(view.reduced.elements()),
        subtrees_(ceil_div<int64_t>(length_, kSubtreeLength)) {}

  Tiling tiling() const {
    const Dims& reduced = view_.reduced;
    int fastest = 0;
    for (int at = 1; at < reduced.count; ++at) {
      if (reduced[at].stride < reduced[fastest].stride) fastest = at;
    }
    if (view_.kept.count && view_.kept[0].stride < reduced[fastest].stride) return across();
    const bool shares_sectors = reduced[0].stride * traits_.element_bytes <= kSectorBytes / 2;
    if (fastest == 0 || shares_sectors || !traits_.ordered) return along();
    return transposed(reduced.elements(fastest));
  }

 private:
  static constexpr int64_t kSectorBytes = 32, kMostSubtrees = kChunk / kSubtreeLength;
  static constexpr int64_t kMostSlots = 4 * kMaxThreads;
  static constexpr int64_t kBlocksPerMultiprocessor = 8;  // With fewer, the last wave shows.
  static constexpr int64_t kWidestPeriod = 1024;          // Of which a block can take many.
  static constexpr int64_t kFewestTransposedLanes = 16;   // With 8, up to 1.5 times as long.

  // The subtrees of a block: several for each thread, while that leaves so many blocks.
  int64_t slots(int64_t blocks_per_multiprocessor = kBlocksPerMultiprocessor) const {
    const int64_t share = rows_ * subtrees_ / (blocks_per_multiprocessor * multiprocessors_);
    return std::clamp<int64_t>(previous_power_of_two(share), kMaxThreads, kMostSlots);
  }

  // In a split. A fold takes a chunk's splits in one warp, and scratch is promised to be under 2%.
  int64_t fewest_subtrees() const {
    const int64_t for_scratch = 128 * traits_.accumulator_bytes / traits_.element_bytes;
    return std::max(kChunk / kLanes, for_scratch) / kSubtreeLength;
  }

  Tiling along() const {
    const int64_t subtrees = smaller(subtrees_, kMostSubtrees);
    return {ReduceKernel::kStridedAlong, subtrees, slots() / subtrees, length_};
  }

  Tiling across() const {
    constexpr auto kKernel = ReduceKernel::kStridedAcross;
    const int64_t sector = std::max<int64_t>(kSectorBytes / traits_.element_bytes, 8);
    // Blocks narrower than a warp waste parts of cache lines, but fill the GPU with no fold.
    const int64_t filling = previous_power_of_two(rows_ / multiprocessors_);
    const int64_t narrowest = smaller(rows_, std::clamp(filling, sector, kLanes));
    const int64_t most = std::max(2 * slots(), filling >= narrowest ? kMostSlots : 0);
    if (subtrees_ <= kMostSubtrees && subtrees_ * narrowest <= most) {
      const int64_t lines = std::max<int64_t>(slots() / subtrees_ / narrowest, 1) * narrowest;
      return {kKernel, subtrees_, lines, length_};
    }
    const int64_t wide = smaller(rows_, slots() > kMaxThreads ? 4 * sector : kLanes);
    const int64_t subtrees =
        std::clamp(previous_power_of_two(slots() / wide), fewest_subtrees(), kMostSubtrees);
    return {kKernel, subtrees, std::max(slots() / subtrees, smaller(wide, kLanes)), length_};
  }

  Tiling transposed(int64_t width) const {
    constexpr auto kKernel = ReduceKernel::kStridedTransposed;
    if (width > kWidestPeriod && length_ > kChunk) {
      // Each line leaves the fold a partial, so they grow long sooner than elsewhere.
      const int64_t in_block = slots(2);
      const int64_t lanes = in_block == kMostSlots ? kLanes : kFewestTransposedLanes;
      const int64_t subtrees = std::max(in_block / lanes, fewest_subtrees());
      return {kKernel, subtrees, lanes, width, width, subtrees * kSubtreeLength};
    }
    const int64_t period = std::max<int64_t>(next_power_of_two(width), kSubtreeLength);
    const int64_t split = smaller(round_up(length_, period), kChunk);
    const int64_t subtrees = split / kSubtreeLength;
    // Threads share the sectors of a period, so a block takes as few rounds as it can.
    const int64_t for_lanes = kFewestTransposedLanes * smaller(period, kWidestPeriod) / split;
    // Each split is a band, so that a block's lines follow one another in memory.
    return {kKernel, subtrees, std::max(kMaxThreads / subtrees, for_lanes), split, width, period};
  }

  const Collapsed& view_;
  ReducerTraits traits_;
  int64_t multiprocessors_, rows_, length_, subtrees_;
};

}  // namespace redux::cuda
