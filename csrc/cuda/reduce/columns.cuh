// Reduces along a dim that is not the fastest, where the kept dim is contiguous. The input is
// pictured as a matrix whose columns are reduced. The code that all kernels share calls the
// elements of one result a row, so `args.rows`, `first_row` and `finish_rows` refer to columns of
// this matrix.
//
// A thread takes the neighbouring columns of one vector, and walks down them in batches of several
// loads. A block has `across` threads side by side, and `down` threads above one another:
//
//                  x = 0      x = 1     ...
//   y = 0       | vector  |  vector  |          `rows_per_thread` rows of the matrix
//   y = 1       | vector  |  vector  |          the next `rows_per_thread`
//
// A warp's loads are coalesced, and nothing is shuffled while it reads. The threads of a column
// combine their totals once, through shared memory. The cost is registers, since a thread has an
// accumulator for each of its columns, and a stack of them (trees.cuh) if the reducer is ordered.
//
// Terms:
// - A vector is 16 bytes, and a word is 4.
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
// - A split is the part of a column that one block reduces. A short column is a single split.
// - The input may be a stack of such matrices. Each is called an outer, and has `inner` columns.
#pragma once

#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

using ColumnsArgs = FamilyArgs<ColumnsParams>;

// Columns up to this length are one batch. They have kernels of their own (kShort), which need so
// few registers that more threads fit.
constexpr int kShortColumn = 4;

// The part of a column that this thread takes, in batches of kRows elements.
template <class R, int kRows, bool kShort>
struct ColumnWalk {
  int x, y;       // The thread's position across the block's columns, and down them.
  int64_t first;  // Its first element's index in the column.
  int step;       // The difference in index from one of its elements to the next.
  int remaining;  // The distance in indices from its first element to the end of the split.
  int batches;

  REDUX_DEVICE ColumnWalk(const ReduceArgs& args, const ColumnThreads& threads, int64_t split) {
    if constexpr (kShort) {
      x = threadIdx.x, y = 0, first = 0, step = 1, remaining = args.geometry.length, batches = 1;
    } else {
      const auto position = divide(threadIdx.x, threads.across);
      const int down = threads.down, depth = threads.rows_per_thread;
      x = position.remainder, y = position.quotient, batches = uint32_t(depth) / kRows;
      // An ordered reducer must pair neighbours first (docs/order.md), so each thread takes
      // consecutive rows of the matrix. For other reducers, thread y takes rows y, y + down, and so
      // on.
      const int offset = R::kOrdered ? y * depth : y;
      step = R::kOrdered ? 1 : down;
      first = split * args.splits.length + offset;
      remaining = y < down ? args.split_length(split) - offset : 0;
    }
  }
};

// Loads one batch: `bytes` from each of kRows rows of the matrix, which lie `step` rows apart from
// `address` on. Rows that are `remaining` or more past the first become padding.
template <class R, bool kAligned, int kRows>
REDUX_DEVICE void load_rows(Vector (&vectors)[kRows], const ColumnsArgs& args, const Reader& reader,
                            const char* address, int bytes, int step, int remaining) {
  using Element = typename R::Element;
  const int64_t stride = step * args.geometry.reduce_stride * sizeof(Element);
  ByteRequest requests[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row, address += stride) {
    requests[row] = {address, row * step < remaining ? bytes : 0};
    vectors[row] = repeated(R::padding());  // These elements change no result.
  }
  if constexpr (!kAligned) {
    reader.anywhere<Element>(vectors, requests);
    if (requests[kRows - 1].end > 0) return;  // The batch is full, and needs no padding.
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (requests[row].end == 0) vectors[row] = repeated(R::padding());
    }
  } else if (int(args.family.prefetch_neighbours)) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row * step < remaining) vectors[row] = load_with_neighbours(requests[row].address);
    }
  } else {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row * step < remaining) vectors[row] = reader.aligned(requests[row].address);
    }
  }
}

// Walks down the vector of columns that starts at `column`, and writes each one's total. Where the
// reducer allows it, elements are combined while still packed in words.
template <class R, bool kAligned, int kRows, bool kShort, int kWidth>
REDUX_DEVICE void reduce_packed_columns(typename R::Acc (&totals)[kWidth], const ColumnsArgs& args,
                                        const ColumnWalk<R, kRows, kShort>& walk,
                                        const char* column, int bytes) {
  using Element = typename R::Element;
  const Reader reader = args.reader();  // Loads the input with a policy for the L2 cache.
  const auto load = [&](Vector(&vectors)[kRows], int batch) {
    const int done = batch * kRows * walk.step;
    const int64_t first = walk.first + done;
    const char* address = column + first * args.geometry.reduce_stride * sizeof(Element);
    load_rows<R, kAligned>(vectors, args, reader, address, bytes, walk.step, walk.remaining - done);
    return first;
  };
  if constexpr (Wordwise<R>::kExists) {
    Vector total;
    combine_batches<Wordwise<R>>(total.word, walk.batches, [&](int batch, uint32_t (&words)[4]) {
      Vector vectors[kRows];
      load(vectors, batch);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t column_words[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row) column_words[row] = vectors[row].word[i];
        words[i] = combine_tree<Wordwise<R>>(column_words);
      }
    });
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      totals[i] = R::lift(element_of<Element>(total, i), /*index=*/0);
  } else {
    combine_batches<R>(totals, walk.batches, [&](int batch, typename R::Acc(&accs)[kWidth]) {
      Vector vectors[kRows];
      const int64_t first = load(vectors, batch);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Register<Element> elements[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row) elements[row] = widened<Element>(vectors[row], i);
        accs[i] = R::reduce(elements, first, walk.step);
      }
    });
  }
}

// Returns whether each thread holds finished totals that make whole, aligned vectors of `out`.
template <class R, int kWidth>
REDUX_DEVICE bool stores_vectors(const ColumnsArgs& args) {
  constexpr int kResultBytes = sizeof(typename R::Result);
  const Geometry& geometry = args.geometry;
  const auto low_bits =
      reinterpret_cast<uintptr_t>(args.out) | geometry.out_outer_stride * kResultBytes;
  return kWidth * kResultBytes >= kVectorBytes && !args.is_split() &&
         args.family.threads.down == 1 && geometry.out_inner_stride == 1 &&
         low_bits % kVectorBytes == 0 && !R::stores_acc(args.recipe) &&
         (args.recipe.finish == Finish::kNone || args.recipe.finish == Finish::kDivideByLength);
}

// Finishes a thread's totals, and stores them as vectors at `offset` in `out`.
template <class R, int kWidth>
REDUX_DEVICE void store_as_vectors(const ReduceArgs& args, const typename R::Acc (&totals)[kWidth],
                                   int64_t offset) {
  using Result = typename R::Result;
  if constexpr (kWidth * sizeof(Result) >= kVectorBytes) {
    Result results[kWidth];
    const auto finish = [&](Finish step) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        results[i] = Result(R::finish(totals[i], step, args.geometry.length));
      }
    };
    args.recipe.finish == Finish::kNone ? finish(Finish::kNone) : finish(Finish::kDivideByLength);
    store_vectors(static_cast<Result*>(args.out) + offset, results);
  }
}

// Returns the minimum blocks per multiprocessor, for __launch_bounds__. Large accumulators, or a
// stack of them, need more than 64 registers per thread.
template <class R, bool kShort>
constexpr int column_min_blocks() {
  constexpr int kTotalsBytes = kPerVector<typename R::Element> * sizeof(typename R::Acc);
  if (kTotalsBytes * (R::kOrdered && !kShort ? kStackLevels + 1 : 1) > 64) return 2;
  return Wordwise<R>::kExists || kShort ? kMinBlocksFor64Registers : 3;
}

// Without kAligned, the rows of the matrix may start anywhere, and each vector is made from two
// aligned loads and a shift.
template <class R, bool kAligned, bool kShort>
__global__ void __launch_bounds__(kMaxThreads, column_min_blocks<R, kShort>())
    columns(const __grid_constant__ ColumnsArgs args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kWidth = kPerVector<Element>;
  // A shifted vector takes two loads, so a batch of those has half as many rows.
  constexpr int kRows = kShort ? kShortColumn : kAligned ? 8 : 4;
  const Geometry& geometry = args.geometry;

  const auto [group, split] = kShort ? Task{blockIdx.x, /*split=*/0} : args.task(blockIdx.x);
  ColumnWalk<R, kRows, kShort> walk(args, args.family.threads, split);
  const int across = args.family.threads.across.value;
  const auto [outer, vector] = divide(group * across + walk.x, args.family.vectors_per_outer);
  const int64_t inner = vector * kWidth;
  const int width = kAligned ? kWidth : smaller<int64_t>(geometry.inner - inner, kWidth);
  const char* column = args.input + (outer * geometry.outer_stride + inner) * sizeof(Element);
  const bool inside = outer < geometry.outer && walk.y < int(args.family.threads.down);
  if (!inside) walk.remaining = 0;
  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;

  Acc totals[kWidth];
  reduce_packed_columns<R, kAligned>(totals, args, walk, column, width * sizeof(Element));

  // Only the last block can hold a vector that is only partly filled.
  const bool is_full_vector = kAligned || (geometry.outer == 1 && blockIdx.x < gridDim.x - 1);
  if (is_full_vector && stores_vectors<R, kWidth>(args)) {
    if (inside) store_as_vectors<R>(args, totals, outer * geometry.out_outer_stride + inner);
    return;
  }
  // Otherwise the totals go through shared memory, as an array [down][the block's columns], whose
  // pitch is odd to avoid bank conflicts. `first_row_of` returns the number of the first result in
  // a vector of columns. With 10 columns per outer and 8 per vector, vectors 0 to 3 start at 0, 8,
  // 10 and 18.
  const auto first_row_of = [&](int64_t index) {
    if constexpr (kAligned) return smaller(index * kWidth, args.rows);
    const auto position = divide(index, args.family.vectors_per_outer);
    return smaller(position.quotient * geometry.inner + position.remainder * kWidth, args.rows);
  };
  const int64_t first_row = first_row_of(group * across);
  const int pitch = across * kWidth | 1;
  Acc* own_totals =
      shared_memory<Acc>() + walk.y * pitch + int(outer * geometry.inner + inner - first_row);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (inside && i < width) own_totals[i] = totals[i];
  }
  finish_rows<R>(args, first_row, first_row_of((group + 1) * across) - first_row, split,
                 kShort ? 1 : args.family.threads.down, pitch,
                 [](int row) { return shared_memory<Acc>() + row; });
}

}  // namespace redux::cuda
