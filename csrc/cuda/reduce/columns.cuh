// Reductions whose reduced dim is not the fastest. A thread takes neighbouring columns, a vector
// wide, and walks down them in batches.
#pragma once

#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

using ColumnsArgs = FamilyArgs<ColumnsParams>;

// Columns this short are one batch, and need so few registers that more threads fit.
constexpr int kShortColumn = 4;

// The part of a column that this thread takes.
template <class R, int kRows, bool kShort>
struct ColumnWalk {
  int x, y;
  int64_t first;  // Its first element's place in the column.
  int step;       // From one of its elements to the next.
  int left;       // Places from its first to the end of the split.
  int batches;

  REDUX_DEVICE ColumnWalk(const ReduceArgs& p, const ColumnThreads& threads, int64_t split) {
    if constexpr (kShort) {
      x = threadIdx.x, y = 0, first = 0, step = 1, left = p.geometry.length, batches = 1;
    } else {
      const auto place = divide(threadIdx.x, threads.across);
      const int down = threads.down, depth = threads.rows_each;
      x = place.remainder, y = place.quotient, batches = uint32_t(depth) / kRows;
      // In the fixed order a thread takes consecutive rows. Otherwise threads interleave theirs.
      const int offset = R::kOrdered ? y * depth : y;
      step = R::kOrdered ? 1 : down;
      first = split * p.splits.length + offset;
      left = y < down ? p.split_length(split) - offset : 0;
    }
  }
};

// Loads `bytes` of each of kRows rows from `address`, or padding from the `left`th place on.
template <class R, bool kAligned, int kRows>
REDUX_DEVICE void load_rows(Vector (&vectors)[kRows], const ColumnsArgs& p, const Reader& reader,
                            const char* address, int bytes, int step, int left) {
  using Element = typename R::Element;
  const int64_t stride = step * p.geometry.reduce_stride * sizeof(Element);
  Request wanted[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row, address += stride) {
    wanted[row] = {address, row * step < left ? bytes : 0};
    vectors[row] = repeated(R::padding());
  }
  if constexpr (!kAligned) {
    reader.anywhere<Element>(vectors, wanted);
    if (wanted[kRows - 1].to > 0) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (wanted[row].to == 0) vectors[row] = repeated(R::padding());
    }
  } else if (int(p.family.prefetch_neighbours)) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row * step < left) vectors[row] = load_with_neighbours(wanted[row].address);
    }
  } else {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row * step < left) vectors[row] = reader.aligned(wanted[row].address);
    }
  }
}

template <class R, bool kAligned, int kRows, bool kShort, int kWidth>
REDUX_DEVICE void reduce_packed_columns(typename R::Acc (&totals)[kWidth], const ColumnsArgs& p,
                                        const ColumnWalk<R, kRows, kShort>& walk,
                                        const char* column, int bytes) {
  using Element = typename R::Element;
  const Reader reader = p.reader();
  const auto load = [&](Vector(&vectors)[kRows], int batch) {
    const int done = batch * kRows * walk.step;
    const int64_t first = walk.first + done;
    const char* address = column + first * p.geometry.reduce_stride * sizeof(Element);
    load_rows<R, kAligned>(vectors, p, reader, address, bytes, walk.step, walk.left - done);
    return first;
  };
  if constexpr (Wordwise<R>::kExists) {
    Vector total;
    combine_batches<Wordwise<R>>(total.word, walk.batches, [&](int batch, uint32_t (&words)[4]) {
      Vector vectors[kRows];
      load(vectors, batch);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t down[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row) down[row] = vectors[row].word[i];
        words[i] = combine_tree<Wordwise<R>>(down);
      }
    });
#pragma unroll
    for (int i = 0; i < kWidth; ++i) totals[i] = R::lift(element_of<Element>(total, i), 0);
  } else {
    combine_batches<R>(totals, walk.batches, [&](int batch, typename R::Acc(&accs)[kWidth]) {
      Vector vectors[kRows];
      const int64_t first = load(vectors, batch);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Register<Element> down[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row) down[row] = widened<Element>(vectors[row], i);
        accs[i] = R::reduce(down, first, walk.step);
      }
    });
  }
}

// Whether a thread's results are whole vectors of `out`.
template <class R, int kWidth>
REDUX_DEVICE bool stores_vectors(const ColumnsArgs& p) {
  constexpr int kSize = sizeof(typename R::Result);
  const Geometry& g = p.geometry;
  const auto low_bits = reinterpret_cast<uintptr_t>(p.out) | g.out_outer_stride * kSize;
  return kWidth * kSize >= kVectorBytes && !p.is_split() && p.family.threads.down == 1 &&
         g.out_inner_stride == 1 && low_bits % kVectorBytes == 0 && !R::stores_acc(p.recipe) &&
         (p.recipe.finish == Finish::kNone || p.recipe.finish == Finish::kDivideByLength);
}

template <class R, int kWidth>
REDUX_DEVICE void store_as_vectors(const ReduceArgs& p, const typename R::Acc (&totals)[kWidth],
                                   int64_t offset) {
  using Result = typename R::Result;
  if constexpr (kWidth * sizeof(Result) >= kVectorBytes) {
    Result results[kWidth];
    const auto finish = [&](Finish step) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        results[i] = Result(R::finish(totals[i], step, p.geometry.length));
      }
    };
    p.recipe.finish == Finish::kNone ? finish(Finish::kNone) : finish(Finish::kDivideByLength);
    store_vectors(static_cast<Result*>(p.out) + offset, results);
  }
}

// Wide accumulators, or a stack of them, need more than 64 registers.
template <class R, bool kShort>
constexpr int kColumnBlocks =
    kPerVector<typename R::Element> * sizeof(typename R::Acc) * (R::kOrdered && !kShort ? 4 : 1) >
            64
        ? 2
    : Wordwise<R>::kExists || kShort ? kBlocksOf64Registers
                                     : 3;

template <class R, bool kAligned, bool kShort>
__global__ void __launch_bounds__(kMaxThreads, kColumnBlocks<R, kShort>)
    columns(const __grid_constant__ ColumnsArgs p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kWidth = kPerVector<Element>;
  // A shifted vector takes two loads.
  constexpr int kRows = kShort ? kShortColumn : kAligned ? 8 : 4;
  const Geometry& g = p.geometry;

  const auto [group, split] = kShort ? Task{blockIdx.x, 0} : p.task(blockIdx.x);
  ColumnWalk<R, kRows, kShort> walk(p, p.family.threads, split);
  const int across = p.family.threads.across.value;
  const auto [outer, vector] = divide(group * across + walk.x, p.family.vectors_per_outer);
  const int64_t inner = vector * kWidth;
  const int width = kAligned ? kWidth : smaller<int64_t>(g.inner - inner, kWidth);
  const char* column = p.input + (outer * g.outer_stride + inner) * sizeof(Element);
  const bool inside = outer < g.outer && walk.y < int(p.family.threads.down);
  if (!inside) walk.left = 0;
  if (!begin_launch(p)) return;

  Acc totals[kWidth];
  reduce_packed_columns<R, kAligned>(totals, p, walk, column, width * sizeof(Element));

  // Only the last block can hold a partial vector.
  const bool whole = kAligned || (g.outer == 1 && blockIdx.x < gridDim.x - 1);
  if (whole && stores_vectors<R, kWidth>(p)) {
    if (inside) store_as_vectors<R>(p, totals, outer * g.out_outer_stride + inner);
    return;
  }
  const auto row_at = [&](int64_t index) {
    if constexpr (kAligned) return smaller(index * kWidth, p.rows);
    const auto place = divide(index, p.family.vectors_per_outer);
    return smaller(place.quotient * g.inner + place.remainder * kWidth, p.rows);
  };
  const int64_t first_row = row_at(group * across);
  const int pitch = across * kWidth | 1;
  Acc* mine = shared_memory<Acc>() + walk.y * pitch + int(outer * g.inner + inner - first_row);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (inside && i < width) mine[i] = totals[i];
  }
  finish_rows<R>(p, first_row, row_at((group + 1) * across) - first_row, split,
                 kShort ? 1 : p.family.threads.down, pitch,
                 [](int row) { return shared_memory<Acc>() + row; });
}

}  // namespace redux::cuda
