// Reduces the rows of any Geometry (common/reduce_geometry.h) in the fixed order.
//
// Neighbouring rows form a block, and threads share the blocks. If there are too few, they share
// each block's chunks instead. A chunk's tree is split by recursion, down to leaves: subtrees that
// are small enough to be built level by level, in buffers that stay in the cache. All the
// arithmetic is in the loops of loops.h.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "cpu/reduce/loops.h"
#include "cpu/reduce/params.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

constexpr int64_t kLeafElements = 2048;  // So many elements are lifted at once.
constexpr int64_t kBufferBytes = 32768;  // It holds a leaf of the widest accumulator.
constexpr int kBuffers = 16;             // One for each level of a chunk's tree, and spares.

// How a block's elements are read. Every walk gives the same bits.
enum class Walk {
  kAlongRows,   // One row at a time.
  kAcrossRows,  // The same position of many rows at a time.
  kDenseRows,   // Short rows of a power of two, back to back: one flat tree, stopped early.
  kPaddedRows,  // The same, once other short rows have been padded to a power of two.
};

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

  const char* run() const {
    const int64_t blocks = geometry_.outer * blocks_per_outer_;
    const int64_t chunks = ceil_div(length_, kChunk);
    if (chunks == 1 || blocks >= 8 * thread_count()) {
      return run_tasks(blocks, block_rows_ * length_, [&](int64_t index, char* buffers) {
        const Block block = block_at(index);
        char* chunk_totals = buffers + kBufferBytes;
        reduce_chunk(block, 0, buffers);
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

  bool is_one_run() const { return geometry_.run_length == length_; }

  Walk choose_walk() const {
    if (!is_one_run()) return Walk::kAlongRows;
    const bool dense = geometry_.reduce_stride == 1 && geometry_.inner_stride == length_;
    const bool power_of_two = (length_ & (length_ - 1)) == 0;
    const bool few_vectors = length_ < 64 || length_ * loops_.element_size < 256;
    // Unless rows are short, a reducer with no order to keep is quicker with `reduce_strip`.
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

  // These two say which loop reads the elements. With either, a leaf may be a whole chunk.
  bool reduces_strips() const {
    return !loops_.ordered && walk_ == Walk::kAlongRows && is_one_run();
  }

  bool lifts_eights() const {
    const bool contiguous = geometry_.reduce_stride == 1 && is_one_run();
    return loops_.lift_eights && contiguous && !(walk_ == Walk::kDenseRows && length_ < 8);
  }

  // Returns the rows' length, rounded up to a power of two.
  int64_t padded_length() const { return 2 * left_subtree(length_); }

  int64_t rows_per_block() const {
    if (walk_ == Walk::kAlongRows) return 1;
    if (walk_ == Walk::kDenseRows) return (lifts_eights() ? kChunk : kLeafElements) / length_;
    if (walk_ == Walk::kPaddedRows) return kLeafElements / padded_length();
    // Rows that do not lie side by side are read several times, so they must stay in the cache.
    if (geometry_.inner_stride != 1) return 128;
    // Columns are cut into blocks of equal width, each of which fills at most a quarter of a
    // buffer.
    const int64_t widest = kBufferBytes / 4 / std::max(loops_.acc_size, loops_.element_size);
    return ceil_div(geometry_.inner, ceil_div(geometry_.inner, widest));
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
                        geometry_.inner_stride, first, 0};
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

  // Does the same for a leaf, where `count` is the number of elements in all the block's rows. The
  // levels alternate between two buffers, until one node is left for each row.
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
                          std::min(count - done, geometry_.run_length - position_in_run), 1,
                          first + done, 1};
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
      loops_.reduce_strip({start, count, stride, first, 1}, accs);
      return 1;
    }
    // Whole groups of eight or four elements become one node each.
    const bool eights = lifts_eights();
    const int64_t group = eights ? 8 : 4, groups = eights ? count / 64 * 8 : count / 4;
    if (eights) {
      loops_.lift_eights(start, groups, accs);
    } else {
      loops_.lift_fours({start, groups, 4 * stride, first, 4}, stride, accs);
    }

    // The remaining elements are lifted singly, and halved until they reach the same level.
    const int64_t done = groups * group;
    int64_t nodes = count - done;
    if (nodes == 0) return groups;
    loops_.lift({advance(start, done * stride), nodes, stride, first + done, 1}, spare);
    for (int64_t size = 2; size <= group; size *= 2, nodes = ceil_div<int64_t>(nodes, 2)) {
      char* to = size == group ? accs + groups * loops_.acc_size : spare + nodes * loops_.acc_size;
      loops_.halve(spare, nodes, to);
      spare = to;
    }
    return groups + nodes;
  }

  const Recipe& recipe_;
  const Geometry& geometry_;
  const int64_t length_;  // Of a row.
  const Loops& loops_;
  const char* input_;
  void* out_;
  Walk walk_;
  int64_t block_rows_, blocks_per_outer_;
};

// The buffers are the input and the result.
const char* run_reduce(const ReduceParams& params, void* const* buffers, void*) {
  const Loops loops = find_loops(params.recipe);
  if (loops.lift == nullptr) return kOutOfDate;
  return Reduction(params, loops, buffers[0], buffers[1]).run();
}

// Returns a view's geometry, or nothing if its dims do not merge to two kept and one reduced.
std::optional<Geometry> geometry_of(const View& view) {
  const auto [kept, reduced] = collapse(view, false);
  if (kept.count > 2 || reduced.count != 1) return {};
  const Dim outer = kept[1], inner = kept[0], row = reduced[0];
  return Geometry{outer.size, inner.size,       row.size,         outer.stride, inner.stride,
                  row.stride, outer.out_stride, inner.out_stride, row.size,     0};
}

// common/view.h says what this is for. The CPU needs no scratch memory from its caller.
const char* measure_view(const ViewParams& params, void* const* buffers, void*) {
  *static_cast<int64_t*>(buffers[0]) = geometry_of(params.view) ? 0 : kCannotTakeView;
  return nullptr;
}

const char* run_view(const ViewParams& params, void* const* buffers, void*) {
  return run_reduce({params.recipe, *geometry_of(params.view)}, buffers, nullptr);
}

const RegisterLauncher launcher("reduce", unpacking<ReduceParams, run_reduce>);
const RegisterLauncher view_measurer("measure_view", unpacking<ViewParams, measure_view>);
const RegisterLauncher view_launcher("reduce_view", unpacking<ViewParams, run_view>);

}  // namespace
}  // namespace redux::cpu
