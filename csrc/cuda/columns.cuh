// Reductions whose reduced dim is not the fastest. A thread takes neighbouring columns, a pack
// wide, and walks down them in batches.
#pragma once

#include "cuda/column_tree.cuh"

namespace redux::cuda {

enum class Column { kAligned, kShifted, kScalar };

template <class Element, Column kColumn>
constexpr int kColumnsPerThread = kColumn == Column::kScalar ? 1 : kPerPack<Element>;

// A shifted pack takes two loads.
template <Column kColumn>
constexpr int kRowsPerBatch = kColumn == Column::kShifted ? 4 : 8;

// Reduces a batch of rows `first`, `first + step`, ..., of which the first `left` places exist.
template <class R, Column kColumn, int kWidth>
REDUX_DEVICE void reduce_batch(typename R::Acc (&accs)[kWidth], const ReduceParams& p,
                               const char* column, int width, int64_t first, int step, int left) {
  using Element = typename R::Element;
  constexpr int kRows = kRowsPerBatch<kColumn>;
  const int64_t row_bytes = p.geometry.reduce_stride * sizeof(Element);
  const char* addresses[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    addresses[row] = row == 0 ? column + first * row_bytes : addresses[row - 1] + step * row_bytes;
  }
  Element elements[kRows];
  if constexpr (kColumn == Column::kScalar) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      elements[row] =
          row * step < left ? *reinterpret_cast<const Element*>(addresses[row]) : R::padding();
    }
    accs[0] = R::reduce(elements, first, step);
  } else {
    Pack packs[kRows];
    int bytes[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      packs[row] = repeated(R::padding());
      bytes[row] = row * step < left ? width * sizeof(Element) : 0;
    }
    load_packs<Element, kColumn == Column::kAligned ? Access::kAligned : Access::kShifted>(
        packs, addresses, bytes, p.span());
    if (kColumn == Column::kShifted && bytes[kRows - 1] == 0) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (bytes[row] == 0) packs[row] = repeated(R::padding());
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) elements[row] = element_of<Element>(packs[row], i);
      accs[i] = R::reduce(elements, first, step);
    }
  }
}

// Writes a thread's results as whole packs if they lie so in `out`, and says whether it did.
template <class R, int kWidth>
REDUX_DEVICE bool store_packed(const ReduceParams& p, const typename R::Acc (&totals)[kWidth],
                               int64_t outer, int64_t inner) {
  using Result = typename R::Result;
  const Geometry& g = p.geometry;
  const auto low_bits = reinterpret_cast<uintptr_t>(p.out) | g.out_outer_stride * sizeof(Result);
  if (p.pieces.count > 1 || g.out_inner_stride != 1 || low_bits % kPackBytes != 0 ||
      R::stores_acc(p.recipe) || p.recipe.finish == Finish::kSquareRoot) {
    return false;
  }
  if (outer < g.outer && threadIdx.y == 0) {
    const Finish step = p.recipe.finish == Finish::kNone ? Finish::kNone : Finish::kDivideByLength;
    Result results[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) results[i] = Result(R::finish(totals[i], step, g.length));
    store_packs(static_cast<Result*>(p.out) + outer * g.out_outer_stride + inner, results);
  }
  return true;
}

// Block: (threads across the columns, a power of two of threads down them).
template <class R, Column kColumn>
__global__ void __launch_bounds__(kMaxThreads,
                                  kColumn == Column::kScalar ? kBlocksOf64Registers : 2)
    columns(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kWidth = kColumnsPerThread<Element, kColumn>;
  constexpr int kRows = kRowsPerBatch<kColumn>;
  const Geometry& g = p.geometry;

  const Division block = divide(blockIdx.x, p.blocks_per_piece);
  const int64_t piece = p.pieces.first + block.quotient;
  const int64_t first_pack = block.remainder * blockDim.x;
  const Division place = divide(first_pack + threadIdx.x, p.packs_per_outer);
  const int64_t outer = place.quotient, inner = place.remainder * kWidth;
  const char* column =
      p.input + (outer * g.outer_stride + inner * g.inner_stride) * sizeof(Element);
  const int width = smaller<int64_t>(g.inner - inner, kWidth);
  const int length = outer < g.outer ? p.piece_length(piece) : 0;

  // Order needs a thread's rows to be neighbours. Without it, neighbouring threads' rows are.
  const int rows_per_thread = p.pieces.length >> (31 - __clz(blockDim.y));
  const int step = R::kOrdered ? 1 : blockDim.y;
  const int first = R::kOrdered ? threadIdx.y * rows_per_thread : threadIdx.y;
  begin_launch(p.shape);

  Acc totals[kWidth];
  combine_batches<R>(totals, rows_per_thread / kRows, [&](int batch, Acc(&accs)[kWidth]) {
    const int row = first + batch * kRows * step;
    reduce_batch<R, kColumn>(accs, p, column, width, piece * p.pieces.length + row, step,
                             length - row);
  });
  combine_over_y<R>(totals);

  if constexpr (kColumn == Column::kScalar) {
    if (threadIdx.y == 0 && outer < g.outer) {
      p.store_piece<R>(outer * g.inner + inner, piece, totals[0]);
    }
  } else {
    if constexpr (kColumn == Column::kAligned &&
                  kWidth * sizeof(typename R::Result) >= kPackBytes) {
      if (store_packed<R>(p, totals, outer, inner)) return;
    }
    // Through shared memory, so that neighbouring threads write neighbouring results.
    Acc* shared = shared_memory<Acc>();
    if (threadIdx.y == 0) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) shared[i * column_pitch() + threadIdx.x] = totals[i];
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.y * blockDim.x + threadIdx.x; i < blockDim.x * kWidth;
         i += blockDim.x * blockDim.y) {
      const Division pack = divide(first_pack + i / kWidth, p.packs_per_outer);
      const int64_t index = pack.remainder * kWidth + i % kWidth;
      if (pack.quotient < g.outer && index < g.inner) {
        const Acc total = shared[i % kWidth * column_pitch() + i / kWidth];
        p.store_piece<R>(pack.quotient * g.inner + index, piece, total);
      }
    }
  }
}

}  // namespace redux::cuda
