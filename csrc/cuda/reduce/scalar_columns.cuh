// Reduces columns with any strides and alignment. This is the general kernel for a reduced dim that
// is not the fastest.
//
// Threads are laid out across and down the columns as in columns.cuh, but each load takes a single
// element. To have enough bytes in flight, a thread takes several columns, a block's width apart,
// so that a warp's loads are still neighbours. It issues several times as many loads as
// columns.cuh, which matters most for narrow elements.
#pragma once

#include "cuda/reduce/columns.cuh"

namespace redux::cuda {

// The columns that a thread takes.
template <class Element, bool kShort>
constexpr int kScalarColumns = (sizeof(Element) < 8 ? 4 : 2) * (kShort ? 2 : 1);

// The launch bound. With an index, or a stack of widened elements, not all loads would be in flight
// in 64 registers.
template <class R>
constexpr int kScalarBlocks =
    R::kIndexed || (R::kOrdered && sizeof(typename R::Element) < sizeof(typename R::Acc))
        ? 3
        : kBlocksOf64Registers;

// A block takes one split of `across * kWidth` columns, which may lie in several outers. kShort is
// for columns of up to kShortColumn elements, which one thread finishes.
template <class R, bool kShort>
__global__ void __launch_bounds__(kMaxThreads, kScalarBlocks<R>)
    scalar_columns(const __grid_constant__ FamilyArgs<ColumnThreads> args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kWidth = kScalarColumns<Element, kShort>, kRows = kShort ? kShortColumn : 8;
  const Geometry& geometry = args.geometry;

  const auto [group, split] = kShort ? Task{blockIdx.x, 0} : args.task(blockIdx.x);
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
  if (!begin_launch(args)) return;

  Acc totals[kWidth];
  combine_batches<R>(totals, walk.batches, [&](int batch, Acc(&accs)[kWidth]) {
    const int done = batch * kRows * walk.step, remaining = walk.remaining - done;
    Element loaded[kRows][kWidth];
#pragma unroll
    for (int row = 0; row < kRows; ++row, address += stride) {
      pin(address);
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
