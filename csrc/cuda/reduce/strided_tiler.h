// Chooses the strided kernel's walk (strided.cuh), which is the direction in which its lanes read
// memory, and how much of a view each block takes. No choice changes a bit of the result. The
// numbers were tuned on an H100.
//
// Terms:
// - A split is the part of a long row that one block reduces, and a partial is its total. A fold is
//   the launch that combines each row's partials.
// - A subtree is the 32 consecutive elements of a row that one thread reduces at a time. A block's
//   subtrees are also called its slots. A chunk is 8192 elements, the longest split.
// - A line is one split of one row, and a block takes several.
// - A band is a range of a row, and owns the lines that start in it. It is the whole row unless the
//   view is transposed.
// - In a transposed view, elements that are `width` apart in a row are neighbours in memory. A line
//   is then cut into periods, whose length is a power of two.
#pragma once

#include "cuda/reduce/fold_plan.h"
#include "cuda/reduce/strided_tile.h"

namespace redux::cuda {

inline int64_t previous_power_of_two(int64_t n) { return n < 1 ? 1 : next_power_of_two(n + 1) / 2; }

// The tiler's choices.
struct Tiling {
  ReduceKernel kernel;
  int64_t subtrees, lines;  // The subtrees in a line, and the lines in a block.
  int64_t band_length;
  int64_t width = 1, period_length = kSubtreeLength;
};

// Chooses the Tiling of one view. A sector is the 32 bytes that the memory system moves at a time.
class Tiler {
 public:
  Tiler(const Collapsed& view, const ReducerTraits& traits, int64_t multiprocessors)
      : view_(view),
        traits_(traits),
        multiprocessors_(multiprocessors),
        rows_(view.kept.elements()),
        length_(view.reduced.elements()),
        subtrees_(ceil_div<int64_t>(length_, kSubtreeLength)) {}

  // Chooses the walk by the dim that has the smallest stride.
  Tiling tiling() const {
    const Dims& reduced = view_.reduced;
    int fastest = 0;
    for (int dim = 1; dim < reduced.count; ++dim) {
      if (reduced[dim].stride < reduced[fastest].stride) fastest = dim;
    }
    if (view_.kept.count && view_.kept[0].stride < reduced[fastest].stride) return across();
    const bool shares_sectors = reduced[0].stride * traits_.element_bytes <= kSectorBytes / 2;
    if (fastest == 0 || shares_sectors || !traits_.ordered) return along();
    return transposed(reduced.elements(fastest));
  }

 private:
  static constexpr int64_t kSectorBytes = 32, kMostSubtrees = kChunk / kSubtreeLength;
  static constexpr int64_t kMostSlots = 4 * kMaxThreads;
  // With fewer blocks, the time that the GPU is partly idle in the last wave becomes noticeable.
  static constexpr int64_t kBlocksPerMultiprocessor = 8;
  // Up to this width, a block can take many periods that each cover the whole width.
  static constexpr int64_t kWidestPeriod = 1024;
  // The fewest lanes that read side by side in a transposed view. With 8, a call takes up to 1.5
  // times as long.
  static constexpr int64_t kFewestTransposedLanes = 16;

  // Returns how many subtrees a block should take: several for each thread, as long as each
  // multiprocessor still gets `blocks_per_multiprocessor` blocks.
  int64_t slots(int64_t blocks_per_multiprocessor = kBlocksPerMultiprocessor) const {
    const int64_t share = rows_ * subtrees_ / (blocks_per_multiprocessor * multiprocessors_);
    return std::clamp<int64_t>(previous_power_of_two(share), kMaxThreads, kMostSlots);
  }

  // Returns the subtrees in the shortest split. It has two limits: a fold combines a chunk's
  // partials in one warp, and the partials must take under 2% of the input's memory.
  int64_t fewest_subtrees() const {
    const int64_t for_scratch = 128 * traits_.accumulator_bytes / traits_.element_bytes;
    return std::max(kChunk / kWarp, for_scratch) / kSubtreeLength;
  }

  // A line is a whole row, or one chunk of it.
  Tiling along() const {
    const int64_t subtrees = smaller(subtrees_, kMostSubtrees);
    return {ReduceKernel::kStridedAlong, subtrees, slots() / subtrees, length_};
  }

  // A block takes neighbouring rows: whole if they fit, and otherwise one split of each.
  Tiling across() const {
    constexpr auto kKernel = ReduceKernel::kStridedAcross;
    const int64_t sector_rows = std::max<int64_t>(kSectorBytes / traits_.element_bytes, 8);
    // Blocks narrower than a warp waste parts of cache lines, but can fill the GPU without
    // splitting rows, and so need no fold.
    const int64_t rows_to_fill = previous_power_of_two(rows_ / multiprocessors_);
    const int64_t narrowest = smaller(rows_, std::clamp<int64_t>(rows_to_fill, sector_rows, kWarp));
    const int64_t most_slots = std::max(2 * slots(), rows_to_fill >= narrowest ? kMostSlots : 0);
    if (subtrees_ <= kMostSubtrees && subtrees_ * narrowest <= most_slots) {
      const int64_t lines = std::max<int64_t>(slots() / subtrees_ / narrowest, 1) * narrowest;
      return {kKernel, subtrees_, lines, length_};
    }
    const int64_t block_rows =
        smaller<int64_t>(rows_, slots() > kMaxThreads ? 4 * sector_rows : kWarp);
    const int64_t subtrees =
        std::clamp(previous_power_of_two(slots() / block_rows), fewest_subtrees(), kMostSubtrees);
    const int64_t lines = std::max(slots() / subtrees, smaller<int64_t>(block_rows, kWarp));
    return {kKernel, subtrees, lines, length_};
  }

  // If the width is large, each `width` elements of a row are a band. Otherwise a line holds
  // several periods, each of which covers the width.
  Tiling transposed(int64_t width) const {
    constexpr auto kKernel = ReduceKernel::kStridedTransposed;
    if (width > kWidestPeriod && length_ > kChunk) {
      // Each line makes a partial for the fold to add, so this prefers longer lines to more blocks.
      const int64_t block_slots = slots(/*blocks_per_multiprocessor=*/2);
      const int64_t lanes = block_slots == kMostSlots ? kWarp : kFewestTransposedLanes;
      const int64_t subtrees = std::max(block_slots / lanes, fewest_subtrees());
      return {kKernel, subtrees, lanes, width, width, subtrees * kSubtreeLength};
    }
    const int64_t period = std::max<int64_t>(next_power_of_two(width), kSubtreeLength);
    const int64_t split = smaller(round_up(length_, period), kChunk);
    const int64_t subtrees = split / kSubtreeLength;
    // Threads share the sectors of a period, so a block takes as few rounds as it can.
    const int64_t lines_for_lanes = kFewestTransposedLanes * smaller(period, kWidestPeriod) / split;
    // Each split is a band, so that a block's lines follow one another in memory.
    const int64_t lines = std::max(kMaxThreads / subtrees, lines_for_lanes);
    return {kKernel, subtrees, lines, split, width, period};
  }

  const Collapsed& view_;
  ReducerTraits traits_;
  int64_t multiprocessors_, rows_, length_, subtrees_;
};

}  // namespace redux::cuda
