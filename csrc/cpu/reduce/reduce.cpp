// The CPU's kernel for sums, extremes and the other plain reductions, in any layout that a Geometry
// describes (common/reduce_geometry.h). A row is the elements that reduce to one result.
//
// A row is reduced in the fixed order (docs/order.md). It is cut into chunks of kChunk = 8192
// elements, each chunk is combined as a binary tree, neighbours first, and the chunks' totals are
// combined from left to right. Only float sums and products need that order (`Loops::ordered`). To
// "lift" an element is to convert it to an accumulator.
//
// Neighbouring rows form a block, and the blocks are divided among the threads. If there are too
// few blocks, their chunks are divided instead. A chunk's tree is split by recursion, down to
// leaves. A leaf here is a subtree that is small enough to be built level by level, in buffers that
// stay in the cache. All the arithmetic is in the loops of loops.h.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "cpu/reduce/loops.h"
#include "cpu/reduce/params.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

constexpr int64_t kLeafElements = 2048;  // The usual limit on the elements in a leaf.
constexpr int64_t kBufferBytes = 32768;  // One buffer holds a leaf of the largest accumulators.
constexpr int kBuffers = 16;             // One for each level of a chunk's tree, and spares.

// How a block's elements are read. Every walk gives the same bits.
//
// kDenseRows treats the whole block as one long row, and stops building its tree when there is one
// node per row. For example, 4 rows of 8 are 32 elements, which three levels reduce to 4 nodes.
enum class Walk {
  kAlongRows,   // One row at a time.
  kAcrossRows,  // The same position of many rows at a time.
  kDenseRows,   // Short rows that lie back to back, and whose length is a power of two.
  kPaddedRows,  // Other short rows. They are padded to a power of two, and then are dense.
};

// Runs one call. There must be at least one row, and rows must not be empty.
class Reduction {
 public:
  Reduction(const ReduceParams& params, const Loops& loops, const void* input, void* out)
      : recipe_(params.recipe),
        geometry_(params.geometry),
        length_(params.geometry.length),
        loops_(loops),
        input_(static_cast<const char*>(input)),
        out_(out),
        walk_(choose_walk()),
        block_rows_(std::min(geometry_.inner, rows_per_block())),
        blocks_per_outer_(ceil_div(geometry_.inner, block_rows_)) {}

  // Returns null, or an error message.
  const char* run() const {
    const int64_t blocks = geometry_.outer * blocks_per_outer_;
    const int64_t chunks = ceil_div(length_, kChunk);
    if (chunks == 1 || blocks >= 8 * thread_count()) {
      return run_tasks(blocks, block_rows_ * length_, [&](int64_t index, char* buffers) {
        const Block block = block_at(index);
        char* chunk_totals = buffers + kBufferBytes;
        reduce_chunk(block, /*chunk=*/0, buffers);
        for (int64_t chunk = 1; chunk < chunks; ++chunk) {
          reduce_chunk(block, chunk, chunk_totals);
          loops_.merge(chunk_totals, block.rows, buffers);
        }
        store(block, buffers);
      });
    }

    // There are too few blocks to keep the threads busy, so they share each block's chunks.
    const int64_t partial_bytes = block_rows_ * loops_.acc_size;
    const Allocation<char> partials = allocate<char>(blocks * chunks * partial_bytes);
    if (!partials) return kOutOfHostMemory;
    const char* error =
        run_tasks(blocks * chunks, block_rows_ * kChunk, [&](int64_t i, char* buffers) {
          const Block block = block_at(i / chunks);
          reduce_chunk(block, i % chunks, buffers);
          std::memcpy(&partials[i * partial_bytes], buffers, block.rows * loops_.acc_size);
        });
    for (int64_t index = 0; index < blocks && error == nullptr; ++index) {
      const Block block = block_at(index);
      char* totals = &partials[index * chunks * partial_bytes];
      for (int64_t chunk = 1; chunk < chunks; ++chunk) {
        loops_.merge(totals + chunk * partial_bytes, block.rows, totals);
      }
      store(block, totals);
    }
    return error;
  }

 private:
  struct Block {
    const char* first;  // The first element of its first row.
    int64_t rows, out_offset;
  };

  // Whether a row's elements are evenly spaced. Otherwise a row consists of several contiguous
  // runs, as when images are reduced over dims (0, 2, 3).
  bool is_one_run() const { return geometry_.run_length == length_; }

  Walk choose_walk() const {
    if (!is_one_run()) return Walk::kAlongRows;
    const bool dense = geometry_.reduce_stride == 1 && geometry_.inner_stride == length_;
    const bool power_of_two = (length_ & (length_ - 1)) == 0;
    const bool few_vectors = length_ < 64 || length_ * loops_.element_size < 256;
    // If the order does not matter, `reduce_strip` is quicker than a tree, except for short rows.
    const bool wants_tree = loops_.ordered || (!loops_.indexed && few_vectors);
    const int64_t longest_dense = (loops_.lift_eights ? kChunk : kLeafElements) / 2;
    if (dense && power_of_two && length_ >= 4 && length_ <= longest_dense && wants_tree) {
      return Walk::kDenseRows;
    }
    if (geometry_.reduce_stride == 1 && length_ > 16 && length_ <= kLeafElements / 4 &&
        wants_tree) {
      return Walk::kPaddedRows;
    }
    const bool short_rows = length_ < 64 && geometry_.inner >= length_;
    const bool columns = geometry_.inner_stride < geometry_.reduce_stride && geometry_.inner >= 8;
    return short_rows || columns ? Walk::kAcrossRows : Walk::kAlongRows;
  }

  // These two methods say whether `reduce_strip` or `lift_eights` reads the elements. Both loops
  // reduce as they read, so with either of them a leaf may be a whole chunk.
  bool reduces_strips() const {
    return !loops_.ordered && walk_ == Walk::kAlongRows && is_one_run();
  }

  bool lifts_eights() const {
    const bool contiguous = geometry_.reduce_stride == 1 && is_one_run();
    return loops_.lift_eights && contiguous && !(walk_ == Walk::kDenseRows && length_ < 8);
  }

  // Returns the rows' length, which must be at least 2, rounded up to a power of two.
  int64_t padded_length() const { return 2 * left_subtree(length_); }

  int64_t rows_per_block() const {
    if (walk_ == Walk::kAlongRows) return 1;
    if (walk_ == Walk::kDenseRows) return (lifts_eights() ? kChunk : kLeafElements) / length_;
    if (walk_ == Walk::kPaddedRows) return kLeafElements / padded_length();
    // Rows that do not lie side by side are read several times, so they must stay in the cache.
    if (geometry_.inner_stride != 1) return 128;
    // Here the rows lie side by side, like the columns of a matrix. They are cut into blocks of
    // equal width, each of which fills at most a quarter of a buffer.
    const int64_t max_block_rows =
        kBufferBytes / 4 / std::max(loops_.acc_size, loops_.element_size);
    return ceil_div(geometry_.inner, ceil_div(geometry_.inner, max_block_rows));
  }

  // Calls `task(index, buffers)` in parallel. A thread keeps its buffers from call to call.
  template <class Task>
  const char* run_tasks(int64_t count, int64_t elements_per_task, Task task) const {
    std::atomic<bool> out_of_memory{false};
    const char* error = parallel_for(count, elements_per_task, [&](int64_t begin, int64_t end) {
      static thread_local Allocation<char> buffers(nullptr, std::free);
      if (!buffers) buffers = allocate<char>(kBuffers * kBufferBytes);
      if (!buffers) out_of_memory = true;
      for (int64_t index = begin; index < end && buffers; ++index) task(index, buffers.get());
    });
    return out_of_memory ? kOutOfHostMemory : error;
  }

  Block block_at(int64_t index) const {
    const int64_t outer = index / blocks_per_outer_;
    const int64_t inner = index % blocks_per_outer_ * block_rows_;
    return {advance(input_, outer * geometry_.outer_stride + inner * geometry_.inner_stride),
            std::min(block_rows_, geometry_.inner - inner),
            outer * geometry_.out_outer_stride + inner * geometry_.out_inner_stride};
  }

  const char* advance(const char* address, int64_t elements) const {
    return address + elements * loops_.element_size;
  }

  void store(const Block& block, const char* totals) const {
    loops_.store(totals, block.rows, out_, block.out_offset, geometry_.out_inner_stride, &recipe_,
                 length_);
  }

  void reduce_chunk(const Block& block, int64_t chunk, char* buffers) const {
    const int64_t first = chunk * kChunk;
    reduce_subtree(block, first, std::min(kChunk, length_ - first), buffers);
  }

  // Reduces `count` elements of each row of the block, from position `first` on. It leaves one
  // accumulator for each row in the first of `buffers`, and overwrites the later ones.
  void reduce_subtree(const Block& block, int64_t first, int64_t count, char* buffers) const {
    if (walk_ == Walk::kAcrossRows && (count == 4 || count == 1)) {
      const Strip strip{advance(block.first, first * geometry_.reduce_stride), block.rows,
                        geometry_.inner_stride, /*index=*/first, /*index_step=*/0};
      return count == 1 ? loops_.lift(strip, buffers)
                        : loops_.lift_fours(strip, geometry_.reduce_stride, buffers);
    }
    if (walk_ != Walk::kAcrossRows &&
        count <= (lifts_eights() || reduces_strips() ? kChunk : kLeafElements)) {
      return reduce_leaf(block, first, count * block.rows, buffers);
    }
    const int64_t left = left_subtree(count);
    reduce_subtree(block, first, left, buffers);
    reduce_subtree(block, first + left, count - left, buffers + kBufferBytes);
    loops_.merge(buffers + kBufferBytes, block.rows, buffers);
  }

  // Implements `reduce_subtree` for a leaf. Here `count` is the number of elements in all the
  // block's rows together. The levels alternate between two buffers, until one node is left for
  // each row.
  void reduce_leaf(const Block& block, int64_t first, int64_t count, char* buffers) const {
    char* from = buffers;
    char* to = buffers + kBufferBytes;
    int64_t nodes = lift_leaf(block, first, count, from, to);
    for (; loops_.combine_eights && nodes % 64 == 0 && nodes >= 8 * block.rows; nodes /= 8) {
      loops_.combine_eights(from, nodes / 8, to);
      std::swap(from, to);
    }
    for (; nodes > block.rows; nodes = ceil_div<int64_t>(nodes, 2)) {
      loops_.halve(from, nodes, to);
      std::swap(from, to);
    }
    if (from != buffers) std::memcpy(buffers, from, block.rows * loops_.acc_size);
  }

  // Reads a leaf's elements, fills `accs` with a low level of its tree, and returns that level's
  // number of nodes. It may overwrite `spare`.
  int64_t lift_leaf(const Block& block, int64_t first, int64_t count, char* accs,
                    char* spare) const {
    if (!is_one_run()) {
      for (int64_t done = 0; done < count;) {
        const int64_t run = (first + done) / geometry_.run_length;
        const int64_t position_in_run = (first + done) % geometry_.run_length;
        const Strip strip{advance(block.first, run * geometry_.run_stride + position_in_run),
                          std::min(count - done, geometry_.run_length - position_in_run),
                          /*stride=*/1, /*index=*/first + done, /*index_step=*/1};
        loops_.lift(strip, accs + done * loops_.acc_size);
        done += strip.count;
      }
      return count;
    }
    if (walk_ == Walk::kPaddedRows) {
      loops_.lift_padded({block.first, block.rows, geometry_.inner_stride}, length_,
                         padded_length(), accs);
      return block.rows * padded_length();
    }
    const int64_t stride = geometry_.reduce_stride;
    const char* start = advance(block.first, first * stride);
    if (reduces_strips()) {
      loops_.reduce_strip({start, count, stride, /*index=*/first, /*index_step=*/1}, accs);
      return 1;
    }
    // Whole groups of eight or four elements become one node each.
    const bool eights = lifts_eights();
    const int64_t group = eights ? 8 : 4, groups = eights ? count / 64 * 8 : count / 4;
    if (eights) {
      loops_.lift_eights(start, groups, accs);
    } else {
      loops_.lift_fours({start, groups, 4 * stride, /*index=*/first, /*index_step=*/4}, stride,
                        accs);
    }

    // The remaining elements are lifted singly, and combined in pairs until they reach the same
    // level. For example, of 75 elements, `lift_eights` turns 64 into 8 nodes. The other 11 become
    // 6, 3 and then 2 nodes, which are appended to those 8.
    const int64_t done = groups * group;
    int64_t nodes = count - done;
    if (nodes == 0) return groups;
    loops_.lift(
        {advance(start, done * stride), nodes, stride, /*index=*/first + done, /*index_step=*/1},
        spare);
    for (int64_t size = 2; size <= group; size *= 2, nodes = ceil_div<int64_t>(nodes, 2)) {
      char* to = size == group ? accs + groups * loops_.acc_size : spare + nodes * loops_.acc_size;
      loops_.halve(spare, nodes, to);
      spare = to;
    }
    return groups + nodes;
  }

  const Recipe& recipe_;
  const Geometry& geometry_;
  const int64_t length_;  // The number of elements in a row.
  const Loops& loops_;
  const char* input_;
  void* out_;
  Walk walk_;
  int64_t block_rows_, blocks_per_outer_;
};

// The buffers are the input and the result.
const char* run_reduce(const ReduceParams& params, void* const* buffers, void* /*stream*/) {
  const Loops loops = find_loops(params.recipe);
  if (loops.lift == nullptr) return kOutOfDate;
  return Reduction(params, loops, buffers[0], buffers[1]).run();
}

// Returns a view's geometry, or nothing if its dims do not merge to two kept and one reduced.
std::optional<Geometry> geometry_of(const View& view) {
  const auto [kept, reduced] = collapse(view, /*any_order=*/false);
  if (kept.count > 2 || reduced.count != 1) return {};
  const Dim outer = kept[1], inner = kept[0], row = reduced[0];
  return Geometry{outer.size,       inner.size,       row.size,
                  outer.stride,     inner.stride,     row.stride,
                  outer.out_stride, inner.out_stride, /*run_length=*/row.size,
                  /*run_stride=*/0};
}

// Tells the C++ runtime whether `run_view` can take this view, by writing to buffers[0] either
// kCannotTakeView or the bytes of temporary memory that the caller must provide. The CPU needs
// none.
const char* measure_view(const ViewParams& params, void* const* buffers, void* /*stream*/) {
  *static_cast<int64_t*>(buffers[0]) = geometry_of(params.view) ? 0 : kCannotTakeView;
  return nullptr;
}

// Reduces a view that `measure_view` has accepted. The buffers are the input and the result.
const char* run_view(const ViewParams& params, void* const* buffers, void* /*stream*/) {
  return run_reduce({params.recipe, *geometry_of(params.view)}, buffers, /*stream=*/nullptr);
}

const RegisterLauncher launcher("reduce", unpacking<ReduceParams, run_reduce>);
const RegisterLauncher view_measurer("measure_view", unpacking<ViewParams, measure_view>);
const RegisterLauncher view_launcher("reduce_view", unpacking<ViewParams, run_view>);

}  // namespace
}  // namespace redux::cpu
