// Reduces columns with any strides and alignment. This is the general kernel for a reduced dim that
// is not the fastest.
//
// As in columns.cuh, a block has `across` threads side by side and `down` threads above one
// another, but each load takes a single element. To have enough bytes in flight, a thread takes
// several columns, `across` columns apart, so that a warp's loads are still coalesced. It issues
// several times as many loads as columns.cuh, which matters most for one- and two-byte elements.
//
// Terms:
// - The input is pictured as a matrix whose columns are reduced (columns.cuh). `args.rows`,
//   `first_row` and `finish_rows` count results, and so refer to columns of that matrix.
// - A split is the part of a column that one block reduces. A short column is a single split.
// - The input may be a stack of such matrices. Each is called an outer, and has `inner` columns.
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
#pragma once

#include "cuda/reduce/columns.cuh"

namespace redux::cuda {

// The number of columns that a thread takes.
template <class Element, bool kShort>
constexpr int kScalarColumns = (sizeof(Element) < 8 ? 4 : 2) * (kShort ? 2 : 1);

// The minimum blocks per multiprocessor, for __launch_bounds__. An argmax, or an ordered reducer
// that widens its elements, needs more than 64 registers to keep all its loads in flight.
template <class R>
constexpr int kScalarMinBlocks =
    R::kIndexed || (R::kOrdered && sizeof(typename R::Element) < sizeof(typename R::Acc))
        ? 3
        : kMinBlocksFor64Registers;

// A block takes one split of `across * kWidth` columns, which may lie in several outers. kShort is
// for columns of up to kShortColumn elements, which one thread finishes.
template <class R, bool kShort>
__global__ void __launch_bounds__(kMaxThreads, kScalarMinBlocks<R>)
    scalar_columns(const __grid_constant__ FamilyArgs<ColumnThreads> args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kWidth = kScalarColumns<Element, kShort>, kRows = kShort ? kShortColumn : 8;
  const Geometry& geometry = args.geometry;

  const auto [group, split] = kShort ? Task{blockIdx.x, /*split=*/0} : args.task(blockIdx.x);
  const ColumnWalk<R, kRows, kShort> walk(args, args.family, split);
  const int across = args.family.across.value;
  const int64_t first_row = group * (across * kWidth);
  const int rows = smaller<int64_t>(args.rows - first_row, across * kWidth);

  // Spare threads repeat the last column, so that only the walk down needs a bounds check.
  const auto row_address = args.rows_from<Element>(first_row);
  const auto column = [&](int i) {
    return reinterpret_cast<const Element*>(row_address(min(walk.x + i * across, rows - 1)));
  };
  const Element* address = column(0);
  int64_t offsets[kWidth] = {};
#pragma unroll
  for (int i = 1; i < kWidth; ++i) offsets[i] = column(i) - address;
  address += walk.first * geometry.reduce_stride;
  const int64_t stride = walk.step * geometry.reduce_stride;
  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;

  Acc totals[kWidth];
  combine_batches<R>(totals, walk.batches, [&](int batch, Acc(&accs)[kWidth]) {
    const int done = batch * kRows * walk.step, remaining = walk.remaining - done;
    Element loaded[kRows][kWidth];
#pragma unroll
    for (int row = 0; row < kRows; ++row, address += stride) {
      keep_in_register(address);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        loaded[row][i] = row * walk.step < remaining ? address[offsets[i]] : R::padding();
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Register<Element> elements[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) elements[row] = loaded[row][i];
      accs[i] = R::reduce(elements, walk.first + done, walk.step);
    }
  });

  const int down = kShort ? 1 : args.family.down, pitch = across * kWidth | 1;
  if constexpr (kShort) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int row = walk.x + i * across;
      if (row < rows) args.store_result<R>(first_row + uint32_t(row), totals[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (walk.y < down) shared_memory<Acc>()[walk.y * pitch + walk.x + i * across] = totals[i];
    }
    finish_rows<R>(args, first_row, rows, split, down, pitch,
                   [](int row) { return shared_memory<Acc>() + row; });
  }
}

}  // namespace redux::cuda
