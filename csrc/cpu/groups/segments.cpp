// Reduces groups of consecutive rows. The input is seen as (outer, length, inner). A row is
// input[o, position, :], a line is input[o, :, i], and a band is a set of neighbouring lines that
// are reduced together (cpu/lines.h). Group g has the positions [offsets[g], offsets[g + 1]). If
// there is an `order`, position p stands for row order[p].
//
// Each group is reduced in the fixed order (docs/order.md): it is cut into chunks of kChunk = 8192
// rows, each chunk is combined as a binary tree, and the chunks' totals are combined from left to
// right. The recipe says which reduction this is. To "lift" an element is to convert it to an
// accumulator, and to "finish" a total is to convert it to a result.
//
// There are two rounds, so that threads can share a long group. The first reduces the complete
// chunks of all groups. A window is an aligned range of kChunk rows. At most one complete chunk
// starts in each window, so the window's number gives that chunk a task, and a slot for its total.
// The second round reduces what is left of each group, and combines it with the chunks' totals. If
// kChunk were 4, the offsets {0, 3, 12} would give:
//
//   row      0  1  2  3  4  5  6  7  8  9  10 11
//   window  |     0     |     1     |     2     |
//   group   |   0    |            1             |
//   round   | second |   first   |   first   |second
#include <cstring>

#include "cpu/groups/params.h"
#include "cpu/reduce/loops.h"
#include "cpu/scratch.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

constexpr int64_t kMaxBandWidth = 2048;
constexpr int64_t kMostGroupsPerTask = 256;
constexpr int64_t kTreeLevels = 16;          // Enough for the recursion over a chunk.
constexpr int64_t kChunkBytes = kChunk * 8;  // Holds a chunk of any element or accumulator.
constexpr int64_t kPrefetchRows = 12;        // How far ahead a gathered row is prefetched.
constexpr int64_t kPrefetchBytes = 512;

// Returns the recipe for a group of one element. The 2-norm of one element is its absolute value,
// even where its square would overflow or underflow.
Recipe recipe_for_one_element(const Recipe& recipe) {
  if (recipe.lift != Lift::kSquare) return recipe;
  return {recipe.element, recipe.result, Lift::kAbs, recipe.combine, Finish::kNone};
}

class Segments {
 public:
  // The buffers are the input, the offsets, the order or null, and the result.
  Segments(const GroupParams& params, void* const* buffers)
      : params_(params),
        lines_(params.lines),
        loops_(find_loops(params.recipe)),
        one_element_recipe_(recipe_for_one_element(params.recipe)),
        one_element_loops_(find_loops(one_element_recipe_)),
        input_(static_cast<const char*>(buffers[0])),
        offsets_(static_cast<const int64_t*>(buffers[1])),
        order_(static_cast<const int64_t*>(buffers[2])),
        out_(buffers[3]),
        bands_(lines_, params.wide ? kMaxBandWidth : 1),
        total_bytes_(bands_.width * loops_.acc_size),
        windows_(lines_.length / kChunk),
        chunk_totals_(allocate<char>(bands_.count * windows_ * total_bytes_)) {}

  // Returns null, or an error message.
  const char* run() const {
    if (loops_.lift == nullptr) return kOutOfDate;
    if (!chunk_totals_) return kOutOfHostMemory;
    const int64_t scratch_bytes =
        (kMostGroupsPerTask + kTreeLevels) * total_bytes_ + (params_.wide ? 0 : 3 * kChunkBytes);
    const char* error =
        for_each_task<char>(bands_.count * windows_, kChunk * bands_.width, scratch_bytes,
                            [&](int64_t task, char* scratch) {
                              reduce_window(task / windows_, task % windows_, scratch);
                            });
    if (error) return error;

    const int64_t groups = params_.groups;
    const int64_t groups_per_task =
        std::clamp<int64_t>(groups / (4 * thread_count()), 1, kMostGroupsPerTask);
    const int64_t tasks_per_band = ceil_div(groups, groups_per_task),
                  rows_per_task = groups_per_task + lines_.length / tasks_per_band;
    return for_each_task<char>(bands_.count * tasks_per_band, rows_per_task * bands_.width,
                               scratch_bytes, [&](int64_t task, char* scratch) {
                                 const int64_t first = task % tasks_per_band * groups_per_task;
                                 reduce_groups(task / tasks_per_band, first,
                                               std::min(first + groups_per_task, groups), scratch);
                               });
  }

 private:
  // Returns the slot for the total of the complete chunk that starts at `first`.
  char* chunk_total(int64_t band_index, int64_t first) const {
    return &chunk_totals_[(band_index * windows_ + first / kChunk) * total_bytes_];
  }

  // Returns the address of the band's first element at this position.
  const char* row(const Band& band, int64_t position) const {
    const int64_t row_index = order_ ? order_[position] : position;
    return input_ + (band.input_offset(lines_) + row_index * lines_.stride) * loops_.element_size;
  }

  // The first round: reduces the chunk that holds the window's last row, provided that the row is
  // in a group and the chunk is complete. Such a chunk always starts in this window.
  void reduce_window(int64_t band_index, int64_t window, char* scratch) const {
    const int64_t last_row = (window + 1) * kChunk - 1;
    // The group that holds the row has the positions from end[-1] up to *end.
    const int64_t* end = std::upper_bound(offsets_, offsets_ + params_.groups + 1, last_row);
    if (end == offsets_ || end > offsets_ + params_.groups) return;
    const int64_t first = last_row - (last_row - end[-1]) % kChunk;
    if (first + kChunk > *end) return;
    reduce_tree(bands_[band_index], first, kChunk, scratch);
    std::memcpy(chunk_total(band_index, first), scratch, total_bytes_);
  }

  // The second round: computes and stores the results of the groups [begin, end).
  void reduce_groups(int64_t band_index, int64_t begin, int64_t end, char* scratch) const {
    const Band band = bands_[band_index];
    const int64_t out_offset = band.out_offset(lines_, params_.groups), inner = lines_.inner;
    // A band of one line collects its totals and stores them in one call, unless the recipe has a
    // finishing step, which depends on each group's length.
    const bool stores_at_once = band.width == 1 && params_.recipe.finish == Finish::kNone;
    char* total = scratch;
    for (int64_t group = begin; group < end; ++group) {
      const int64_t first = offsets_[group], length = offsets_[group + 1] - first;
      if (length == 0) {
        loops_.lift_padding(band.width, total);
      } else if (length == 1) {
        one_element_loops_.lift({row(band, first), band.width, /*stride=*/1}, total);
      } else if (length < kChunk) {
        reduce_tree(band, first, length, total);
      } else {
        std::memcpy(total, chunk_total(band_index, first), total_bytes_);
        for (int64_t done = kChunk; done < length; done += kChunk) {
          const bool is_complete = done + kChunk <= length;
          char* const next =
              is_complete ? chunk_total(band_index, first + done) : total + total_bytes_;
          if (!is_complete) reduce_tree(band, first + done, length - done, next);
          loops_.merge(next, band.width, total);
        }
      }
      if (stores_at_once) {
        total += total_bytes_;
      } else {
        const Recipe* recipe = length == 1 ? &one_element_recipe_ : &params_.recipe;
        loops_.store(total, band.width, out_, out_offset + group * inner, /*stride=*/1, recipe,
                     length);
      }
    }
    if (!stores_at_once) return;
    loops_.store(scratch, end - begin, out_, out_offset + begin * inner, inner, &params_.recipe,
                 /*length=*/0);
  }

  // Reduces 1 to kChunk rows as a binary tree. It writes one total per line of the band to the
  // start of `scratch`, and overwrites the memory after them.
  void reduce_tree(const Band& band, int64_t first, int64_t count, char* scratch) const {
    params_.wide ? tree_of_rows(band, first, count, scratch)
                 : tree_of_values(band, first, count, scratch);
  }

  // Implements `reduce_tree` for a contiguous band. It recurses, and combines whole rows as
  // vectors.
  void tree_of_rows(const Band& band, int64_t first, int64_t count, char* scratch) const {
    if (count == 4 && !order_) {
      return loops_.lift_fours({row(band, first), band.width, /*stride=*/1}, lines_.stride,
                               scratch);
    }
    if (count == 1) {
      if (order_ && first + kPrefetchRows < lines_.length) {
        prefetch(row(band, first + kPrefetchRows),
                 std::min(band.width * loops_.element_size, kPrefetchBytes));
      }
      return loops_.lift({row(band, first), band.width, /*stride=*/1}, scratch);
    }
    const int64_t left = left_subtree(count);
    tree_of_rows(band, first, left, scratch);
    tree_of_rows(band, first + left, count - left, scratch + total_bytes_);
    loops_.merge(scratch + total_bytes_, band.width, scratch);
  }

  // Implements `reduce_tree` for a band of one line. It builds the tree level by level.
  void tree_of_values(const Band& band, int64_t first, int64_t count, char* scratch) const {
    char *from = scratch, *to = scratch + kChunkBytes, *const gathered = scratch + 2 * kChunkBytes;
    Strip strip{row(band, first), count, lines_.stride};
    if (order_) {
      gather(band, first, count, gathered);
      strip = {gathered, count, /*stride=*/1};
    }
    // Only a float sum or product depends on the order. Any other reduction needs no tree.
    if (!loops_.ordered) return loops_.reduce_strip(strip, scratch);
    // One pass reduces every four values to a node. The last one to three values make one more.
    const int64_t fours = count / 4, rest = count % 4;
    char* const last_leaf = from + fours * total_bytes_;
    loops_.lift_fours({strip.first, fours, 4 * strip.stride}, strip.stride, from);
    loops_.lift({strip.first + 4 * fours * strip.stride * loops_.element_size, rest, strip.stride},
                last_leaf);
    for (int64_t i = 1; i < rest; ++i)
      loops_.merge(last_leaf + i * total_bytes_, /*count=*/1, last_leaf);
    for (int64_t nodes = fours + (rest > 0); nodes > 1; nodes = (nodes + 1) / 2) {
      loops_.halve(from, nodes, to);
      std::swap(from, to);
    }
    if (from != scratch) std::memcpy(scratch, from, total_bytes_);
  }

  // Copies a line's elements at `count` positions to a contiguous array. Each element size has its
  // own loop, so that memcpy is inlined.
  void gather(const Band& band, int64_t first, int64_t count, char* to) const {
    const auto copy = [&](auto word) {
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(reinterpret_cast<decltype(word)*>(to) + i, row(band, first + i), sizeof(word));
      }
    };
    if (loops_.element_size == 1) return copy(int8_t());
    if (loops_.element_size == 2) return copy(int16_t());
    loops_.element_size == 4 ? copy(int32_t()) : copy(int64_t());
  }

  const GroupParams& params_;
  const Lines& lines_;
  const Loops loops_;
  const Recipe one_element_recipe_;
  const Loops one_element_loops_;
  const char* input_;
  const int64_t *offsets_, *order_;
  void* out_;
  const Bands bands_;
  const int64_t total_bytes_;  // The size of a band's totals: one accumulator per line.
  const int64_t windows_;
  const Allocation<char> chunk_totals_;
};

// Refuses bad offsets before anything is written. That also catches an index that is out of bounds,
// since the sort that made the offsets then sets the last one to -1.
const char* run_segments(const GroupParams& params, void* const* buffers, void* /*stream*/) {
  const auto* const offsets = static_cast<const int64_t*>(buffers[1]);
  const bool in_range = offsets[0] >= 0 && offsets[params.groups] <= params.lines.length;
  if (!in_range || !std::is_sorted(offsets, offsets + params.groups + 1)) return "bad offsets";
  return params.has_results() ? Segments(params, buffers).run() : nullptr;
}

const RegisterLauncher launcher("segments", unpacking<GroupParams, run_segments>);

}  // namespace
}  // namespace redux::cpu
