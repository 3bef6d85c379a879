// Walks any layout in the fixed order. A task is one chunk of a block of rows; its trees are built
// level by level in buffers that stay in the cache.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <new>
#include <optional>

#include "cpu/parallel.h"
#include "cpu/reduce/loops.h"
#include "cpu/reduce/params.h"

namespace redux::cpu {
namespace {

constexpr int64_t kLeaf = 2048;          // Elements of a row that are lifted at once.
constexpr int64_t kBufferBytes = 32768;  // Holds kLeaf of the widest accumulator.
constexpr int kBuffers = 16;             // One for each level of a chunk's tree, and spares.

using Bytes = std::unique_ptr<char[]>;

Bytes allocate(int64_t bytes) { return Bytes(new (std::nothrow) char[bytes]); }

enum class Walk {
  kAlongRows,   // One row at a time.
  kAcrossRows,  // The same place of many rows at a time.
  kDenseRows,   // Short rows of a power of two, back to back: one flat tree, stopped early.
  kPaddedRows,  // The same, once other short rows have been padded to a power of two.
};

class Reduction {
 public:
  Reduction(const ReduceParams& params, const Loops& loops, const void* input, void* out)
      : recipe_(params.recipe),
        g_(params.geometry),
        loops_(loops),
        input_(static_cast<const char*>(input)),
        out_(out),
        walk_(choose_walk()),
        block_(std::min(g_.inner, rows_per_block())),
        blocks_per_outer_(ceil_div(g_.inner, block_)) {}

  const char* run() const {
    const int64_t blocks = g_.outer * blocks_per_outer_;
    const int64_t chunks = ceil_div(g_.length, kChunk);
    if (chunks == 1 || blocks >= 8 * thread_count()) {
      return for_each(blocks, block_ * g_.length, [&](int64_t index, char* buffers) {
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

    // Too few blocks to keep the threads busy, so they share each block's chunks.
    const int64_t slot = block_ * loops_.acc_size;
    const Bytes partials = allocate(blocks * chunks * slot);
    if (!partials) return kOutOfHostMemory;
    const char* error = for_each(blocks * chunks, block_ * kChunk, [&](int64_t i, char* buffers) {
      const Block block = block_at(i / chunks);
      reduce_chunk(block, i % chunks, buffers);
      std::memcpy(&partials[i * slot], buffers, block.rows * loops_.acc_size);
    });
    for (int64_t index = 0; index < blocks && error == nullptr; ++index) {
      const Block block = block_at(index);
      char* totals = &partials[index * chunks * slot];
      for (int64_t chunk = 1; chunk < chunks; ++chunk) {
        loops_.merge(totals + chunk * slot, block.rows, totals);
      }
      store(block, totals);
    }
    return error;
  }

 private:
  struct Block {
    const char* first;
    int64_t rows, out_offset;
  };

  Walk choose_walk() const {
    if (g_.run_length < g_.length) return Walk::kAlongRows;
    const bool dense = g_.reduce_stride == 1 && g_.inner_stride == g_.length;
    const bool power_of_two = (g_.length & (g_.length - 1)) == 0;
    const bool few_vectors = g_.length < 64 || g_.length * loops_.element_size < 256;
    const bool as_a_tree = loops_.ordered || (!loops_.indexed && few_vectors);
    const int64_t longest_dense = (loops_.lift_eights ? kChunk : kLeaf) / 2;
    if (dense && power_of_two && g_.length >= 4 && g_.length <= longest_dense && as_a_tree) {
      return Walk::kDenseRows;
    }
    if (g_.reduce_stride == 1 && g_.length > 16 && g_.length <= kLeaf / 4 && as_a_tree) {
      return Walk::kPaddedRows;
    }
    const bool short_rows = g_.length < 64 && g_.inner >= g_.length;
    const bool columns = g_.inner_stride < g_.reduce_stride && g_.inner >= 8;
    return short_rows || columns ? Walk::kAcrossRows : Walk::kAlongRows;
  }

  // With either of these two, a leaf may be a whole chunk.
  bool reduces_strips() const {
    return !loops_.ordered && walk_ == Walk::kAlongRows && g_.run_length == g_.length;
  }

  bool lifts_eights() const {
    const bool contiguous = g_.reduce_stride == 1 && g_.run_length == g_.length;
    return loops_.lift_eights && contiguous && !(walk_ == Walk::kDenseRows && g_.length < 8);
  }

  int64_t padded_length() const { return 2 * left_subtree(g_.length); }

  int64_t rows_per_block() const {
    if (walk_ == Walk::kAlongRows) return 1;
    if (walk_ == Walk::kDenseRows) return (lifts_eights() ? kChunk : kLeaf) / g_.length;
    if (walk_ == Walk::kPaddedRows) return kLeaf / padded_length();
    // Rows that do not lie side by side are read several times, so they must stay in the cache.
    if (g_.inner_stride != 1) return 128;
    const int64_t widest = kBufferBytes / 4 / std::max(loops_.acc_size, loops_.element_size);
    return ceil_div(g_.inner, ceil_div(g_.inner, widest));
  }

  template <class Task>
  const char* for_each(int64_t count, int64_t elements_each, Task task) const {
    std::atomic<bool> out_of_memory{false};
    const char* error = parallel_for(count, elements_each, [&](int64_t begin, int64_t end) {
      static thread_local Bytes buffers;
      if (!buffers) buffers = allocate(kBuffers * kBufferBytes);
      if (!buffers) out_of_memory = true;
      for (int64_t index = begin; index < end && buffers; ++index) task(index, buffers.get());
    });
    return out_of_memory ? kOutOfHostMemory : error;
  }

  Block block_at(int64_t index) const {
    const int64_t outer = index / blocks_per_outer_, inner = index % blocks_per_outer_ * block_;
    return {advance(input_, outer * g_.outer_stride + inner * g_.inner_stride),
            std::min(block_, g_.inner - inner),
            outer * g_.out_outer_stride + inner * g_.out_inner_stride};
  }

  const char* advance(const char* address, int64_t elements) const {
    return address + elements * loops_.element_size;
  }

  void store(const Block& block, const char* totals) const {
    loops_.store(totals, block.rows, out_, block.out_offset, g_.out_inner_stride, &recipe_,
                 g_.length);
  }

  void reduce_chunk(const Block& block, int64_t chunk, char* buffers) const {
    const int64_t first = chunk * kChunk;
    reduce_subtree(block, first, std::min(kChunk, g_.length - first), buffers);
  }

  // Leaves one accumulator for each row in the first of `buffers`, and overwrites later ones.
  void reduce_subtree(const Block& block, int64_t first, int64_t count, char* buffers) const {
    if (walk_ == Walk::kAcrossRows && (count == 4 || count == 1)) {
      const Strip strip{advance(block.first, first * g_.reduce_stride), block.rows, g_.inner_stride,
                        first, 0};
      return count == 1 ? loops_.lift(strip, buffers)
                        : loops_.lift_fours(strip, g_.reduce_stride, buffers);
    }
    if (walk_ != Walk::kAcrossRows &&
        count <= (lifts_eights() || reduces_strips() ? kChunk : kLeaf)) {
      return reduce_leaf(block, first, count * block.rows, buffers);
    }
    const int64_t left = left_subtree(count);
    reduce_subtree(block, first, left, buffers);
    reduce_subtree(block, first + left, count - left, buffers + kBufferBytes);
    loops_.merge(buffers + kBufferBytes, block.rows, buffers);
  }

  void reduce_leaf(const Block& block, int64_t first, int64_t count, char* buffers) const {
    char* from = buffers;
    char* to = buffers + kBufferBytes;
    int64_t left = lift_leaf(block, first, count, from, to);
    for (; loops_.combine_eights && left % 64 == 0 && left >= 8 * block.rows; left /= 8) {
      loops_.combine_eights(from, left / 8, to);
      std::swap(from, to);
    }
    for (; left > block.rows; left = ceil_div<int64_t>(left, 2)) {
      loops_.halve(from, left, to);
      std::swap(from, to);
    }
    if (from != buffers) std::memcpy(buffers, from, block.rows * loops_.acc_size);
  }

  // Fills `accs` with one level of the leaf's tree, and returns its size.
  int64_t lift_leaf(const Block& block, int64_t first, int64_t count, char* accs,
                    char* spare) const {
    if (g_.run_length < g_.length) {
      for (int64_t done = 0; done < count;) {
        const int64_t run = (first + done) / g_.run_length, at = (first + done) % g_.run_length;
        const Strip strip{advance(block.first, run * g_.run_stride + at),
                          std::min(count - done, g_.run_length - at), 1, first + done, 1};
        loops_.lift(strip, accs + done * loops_.acc_size);
        done += strip.count;
      }
      return count;
    }
    if (walk_ == Walk::kPaddedRows) {
      loops_.lift_padded({block.first, block.rows, g_.inner_stride}, g_.length, padded_length(),
                         accs);
      return block.rows * padded_length();
    }
    const int64_t stride = g_.reduce_stride;
    const char* start = advance(block.first, first * stride);
    if (reduces_strips()) {
      loops_.reduce_strip({start, count, stride, first, 1}, accs);
      return 1;
    }
    const bool eights = lifts_eights();
    const int64_t group = eights ? 8 : 4, groups = eights ? count / 64 * 8 : count / 4;
    if (eights) {
      loops_.lift_eights(start, groups, accs);
    } else {
      loops_.lift_fours({start, groups, 4 * stride, first, 4}, stride, accs);
    }

    const int64_t done = groups * group;
    int64_t left = count - done;
    if (left == 0) return groups;
    loops_.lift({advance(start, done * stride), left, stride, first + done, 1}, spare);
    for (int64_t size = 2; size <= group; size *= 2, left = ceil_div<int64_t>(left, 2)) {
      char* to = size == group ? accs + groups * loops_.acc_size : spare + left * loops_.acc_size;
      loops_.halve(spare, left, to);
      spare = to;
    }
    return groups + left;
  }

  const Recipe& recipe_;
  const Geometry& g_;
  const Loops& loops_;
  const char* input_;
  void* out_;
  Walk walk_;
  int64_t block_, blocks_per_outer_;
};

const char* run_reduce(const ReduceParams& params, void* const* buffers, void*) {
  const Loops loops = find_loops(params.recipe);
  if (loops.lift == nullptr) return kOutOfDate;
  return Reduction(params, loops, buffers[0], buffers[1]).run();
}

// Nothing if the dims do not merge to two kept ones and one reduced one.
std::optional<Geometry> geometry_of(const View& view) {
  const auto [kept, reduced] = collapse(view, false);
  if (kept.count > 2 || reduced.count != 1) return {};
  const Dim outer = kept[1], inner = kept[0], row = reduced[0];
  return Geometry{outer.size, inner.size,       row.size,         outer.stride, inner.stride,
                  row.stride, outer.out_stride, inner.out_stride, row.size,     0};
}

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
