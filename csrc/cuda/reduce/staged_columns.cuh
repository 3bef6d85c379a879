// Reduces neighbouring columns of one- or two-byte elements, where the rows of the matrix start at
// any address.
//
// Single loads of such narrow elements cannot keep up with memory. So a block copies its columns to
// shared memory in aligned vectors, a tile at a time. There a thread walks down one 32-bit word of
// columns, which costs two loads and a shift for each row.
//
// A block's columns are a strip: all the columns of one or more outers, or some of one outer's. A
// tile is `down` subtrees of `depth` rows each. One word of one subtree is a work item, or slot,
// and thread t takes slots t, t + blockDim.x, and so on. Slots are numbered by (subtree, outer,
// word). For one outer with 12 one-byte columns:
//
//                   columns 0-3   columns 4-7   columns 8-11
//   `depth` rows    slot 0        slot 1        slot 2
//   `depth` rows    slot 3        slot 4        slot 5
//
// The costs are a trip through shared memory, which small inputs do not repay, and bank conflicts
// at some depths, which the planner avoids.
//
// Terms:
// - The input is pictured as a matrix whose columns are reduced (columns.cuh). `args.rows`,
//   `first_row` and `finish_rows` count results, and so refer to columns of that matrix.
// - The input may be a stack of such matrices. Each is called an outer, and has `inner` columns.
// - A split is the part of a column that one block reduces. A short column is a single split.
// - A subtree is an aligned range of a column, a power of two long, that is combined as a binary
//   tree (docs/order.md).
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
#pragma once

#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

// Reduces the two or four staged columns that share a word.
template <class R>
struct WordOfColumns {
  using Element = typename R::Element;
  static constexpr int kWidth = 4 / sizeof(Element), kBatch = 8;
  // Where words combine directly, the columns stay packed and share one accumulator.
  static constexpr bool kPacked = Wordwise<R>::kExists;
  // A thread takes at most 2^16 rows, so a sum of integers fits in 32 bits.
  static constexpr bool kIntegerSum = Wordwise<R>::template kIs<Add<uint64_t>>;
  using Combiner =
      std::conditional_t<kPacked, Wordwise<R>, std::conditional_t<kIntegerSum, Add<int32_t>, R>>;
  static constexpr int kCount = kPacked ? 1 : kWidth;
  using Accs = typename Combiner::Acc[kCount];

  uint32_t top;   // The subtree's first row, as an address in shared memory.
  int pitch;      // Bytes from one row to the next.
  int64_t first;  // The first row's index in the column.

  // Writes the totals over the first `rows` rows, which may be any number up to `depth`.
  REDUX_DEVICE void reduce(Accs& totals, int rows, int depth) const {
    const auto batch = [&](int index, Accs& accs) {
      const int done = index * kBatch;
      if (rows - done >= kBatch) return subtree<kBatch>(accs, done);
      // A short batch has a subtree for each set bit of its length, and they are combined from the
      // smallest up. Seven rows make (rows 0 to 3) + ((rows 4 and 5) + row 6).
      const int remaining = max(rows - done, 0);
#pragma unroll
      for (auto& acc : accs) acc = Combiner::identity();
      if (remaining & 1) subtree<1>(accs, done + (remaining & 6));
      if (remaining & 2) add_subtree<2>(accs, done + (remaining & 4));
      if (remaining & 4) add_subtree<4>(accs, done);
    };
    if (depth <= kBatch) return batch(0, totals);
    combine_batches<Combiner>(totals, ceil_div(depth, kBatch), batch);
  }

  static REDUX_DEVICE void add(Accs& totals, const Accs& more) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] = Combiner::combine(more[i], totals[i]);
  }

  // Returns the total of column `i` of the word.
  static REDUX_DEVICE typename R::Acc column(const Accs& totals, int i) {
    if constexpr (kPacked) {
      return R::lift(element_of<Element>(Words<1>{{totals[0]}}, i), /*index=*/0);
    } else {
      return totals[i];
    }
  }

 private:
  // Writes the totals over the kRows rows that follow the first `done`.
  template <int kRows>
  REDUX_DEVICE void subtree(Accs& accs, int done) const {
    Words<kRows> words;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // Rows that are four apart have the same misalignment within a word, whatever the pitch.
      const uint32_t address = top + (done + row % 4) * pitch;
      const auto* word = static_cast<const uint32_t*>(
          __cvta_shared_to_generic((address & ~3u) + (row & -4) * pitch));
      words.word[row] = __funnelshift_r(word[0], word[1], 8 * address);
    }
    if constexpr (kPacked) {
      accs[0] = combine_tree<Combiner>(words.word);
    } else if constexpr (kIntegerSum && kWidth == 4 && R::kLift == Lift::kSame) {
      // A dot product with a single 1 picks one byte of a word, and adds it.
      using Sum = std::conditional_t<std::is_signed_v<Element>, int32_t, uint32_t>;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Sum sum = 0;
#pragma unroll
        for (const Sum word : words.word) sum = __dp4a(word, Sum(1) << 8 * i, sum);
        accs[i] = sum;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Register<Element> elements[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          elements[row] = widened<Element>(words, row * kWidth + i);
        accs[i] = R::reduce(elements, first + done);
      }
    }
  }

  template <int kRows>
  REDUX_DEVICE void add_subtree(Accs& totals, int done) const {
    Accs accs;
    subtree<kRows>(accs, done);
    add(totals, accs);
  }
};

// A block takes one split of a strip. It stages a tile as one range, as a range for each outer, or
// as a range for each row. A split of several tiles needs a reducer that is not ordered, one outer
// per block, and a thread for each slot.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocksFor64Registers)
    staged_columns(const __grid_constant__ FamilyArgs<StagedColumnsParams> args) {
  using Word = WordOfColumns<R>;
  using Acc = typename R::Acc;
  using Result = typename R::Result;
  constexpr int kItemSize = sizeof(typename R::Element), kWidth = Word::kWidth;
  const Geometry& geometry = args.geometry;
  const StagedColumnsParams& family = args.family;

  const auto [group, split] = args.task(blockIdx.x);
  const auto [outer_group, strip] = divide(group, family.strips_per_outer);
  const int across = family.words_per_strip.value, down = family.subtrees_per_tile;
  const int depth = family.subtree_length;
  const int64_t first_outer = outer_group * family.outers_per_block.value;
  const int64_t start = split * args.splits.length;
  const int64_t first_column = strip * (across * kWidth);
  const int64_t first_row = first_outer * geometry.inner + first_column;
  const int outers = smaller(family.outers_per_block.value, geometry.outer - first_outer);
  const int columns = smaller<int64_t>(across * kWidth, geometry.inner - first_column);
  const int length = args.split_length(split), tile_rows = down * depth;
  const int64_t stride = geometry.reduce_stride * kItemSize;
  const bool range_per_outer = int(family.staging.pitch) && int(family.outers_per_block.value) > 1;
  const int pitch = int(family.staging.pitch) && !range_per_outer ? family.staging.pitch : stride;
  const int outer_pitch =
      range_per_outer ? family.staging.pitch : geometry.outer_stride * kItemSize;
  const int slots = int(family.outers_per_block.value) * down * across;
  const int subtree_pitch = outers * columns | 1;
  const char* source = args.input +
                       (first_outer * geometry.outer_stride + first_column) * kItemSize +
                       start * stride;

  // Shared memory holds one or two tiles, and then the totals: either finished results, which are
  // aligned like `out`, or the subtrees that `finish_rows` combines.
  char* shared = shared_memory_in_register();
  char* totals_memory =
      shared + int(family.staging.bytes) * (int(args.splits.length) > tile_rows ? 2 : 1);
  Result* out = static_cast<Result*>(args.out) + first_row;
  Result* results =
      reinterpret_cast<Result*>(totals_memory + misalignment(reinterpret_cast<char*>(out)));
  Acc* subtrees = reinterpret_cast<Acc*>(totals_memory);

  // Starts to copy the tile that begins `done` rows into the split.
  const auto stage_tile = [&](int done, char* staged) {
    const char* top = source + done * stride;
    const int rows = min(tile_rows, length - done);
    const int bytes = (rows - 1) * pitch + columns * kItemSize;
    if (!int(family.staging.pitch))
      return stage(args.bounds(), top, (outers - 1) * outer_pitch + bytes, staged);
    stage(args.bounds(), top,
          range_per_outer ? Ranges{outers, bytes, geometry.outer_stride * kItemSize, outer_pitch}
                          : Ranges{rows, columns * kItemSize, stride, pitch},
          family.staging.threads_per_range, staged);
  };
  // Reduces a staged tile into `totals`, and after the last tile writes those to shared memory.
  typename Word::Accs totals;
  const auto reduce_tile = [&](int done, const char* staged, bool is_last) {
    const uint32_t top = __cvta_generic_to_shared(staged) + misalignment(source + done * stride);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      const auto [subtree_and_outer, x] = divide(slot, family.words_per_strip);
      const auto [y, outer] = divide(subtree_and_outer, family.outers_per_block);
      const int width = columns - x * kWidth, first = done + y * depth;
      if (width <= 0 || outer >= outers) continue;
      const Word word{top + outer * outer_pitch + y * depth * pitch + 4 * x, pitch, start + first};
      typename Word::Accs accs;
      word.reduce(accs, min(depth, length - first), depth);
      if (done > 0) Word::add(accs, totals);
#pragma unroll
      for (int i = 0; i < Word::kCount; ++i) totals[i] = accs[i];
      if (!is_last) continue;

      const int row = outer * columns + x * kWidth;
      const auto write_totals = [&](auto* target, auto convert) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (i == 0 || i < width) target[i] = convert(Word::column(totals, i));
        }
      };
      if (!int(family.stages_results)) {
        write_totals(subtrees + y * subtree_pitch + row, [](Acc acc) { return acc; });
      } else if (args.recipe.finish == Finish::kNone || !R::kOrdered) {
        write_totals(results + row,
                     [](Acc acc) { return Result(R::finish(acc, Finish::kNone, /*length=*/0)); });
      } else {
        write_totals(results + row, [&](Acc acc) {
          return Result(R::finish(acc, args.recipe.finish, geometry.length));
        });
      }
    }
  };

  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;
  if constexpr (R::kOrdered) {
    stage_tile(/*done=*/0, shared);
    await_staging();
    reduce_tile(/*done=*/0, shared, /*is_last=*/true);
  } else {
    // Double buffering: the next tile is copied while this one is reduced. The first iteration, in
    // which `done` is negative, only starts the first copy.
#pragma unroll 1
    for (int done = -tile_rows, buffer_offset = 0; done < length; done += tile_rows) {
      const bool is_last = done + tile_rows >= length;
      if (done > 0) __syncthreads();
      is_last ? __pipeline_commit() : stage_tile(done + tile_rows, shared + buffer_offset);
      buffer_offset ^= int(family.staging.bytes);
      if (done < 0) continue;
      await_staging</*kPending=*/1>();
      reduce_tile(done, shared + buffer_offset, is_last);
    }
  }
  if (int(family.stages_results)) return unstage(out, results, outers * columns);
  finish_rows<R>(args, first_row, outers * columns, split, down, subtree_pitch,
                 [&](int row) { return subtrees + row; });
}

}  // namespace redux::cuda
