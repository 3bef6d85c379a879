// Columns with any strides and alignment, an element to a load. A thread takes several columns, a
// block's width apart, to have enough bytes in flight.
#pragma once

#include "cuda/reduce/columns.cuh"

namespace redux::cuda {

template <class Element, bool kShort>
constexpr int kScalarColumns = (sizeof(Element) < 8 ? 4 : 2) * (kShort ? 2 : 1);

// With an index, or a stack of widened elements, not all loads would be in flight in 64 registers.
template <class R>
constexpr int kScalarBlocks =
    R::kIndexed || (R::kOrdered && sizeof(typename R::Element) < sizeof(typename R::Acc))
        ? 3
        : kBlocksOf64Registers;

template <class R, bool kShort>
__global__ void __launch_bounds__(kMaxThreads, kScalarBlocks<R>)
    scalar_columns(const __grid_constant__ FamilyArgs<ColumnThreads> p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kWidth = kScalarColumns<Element, kShort>, kRows = kShort ? kShortColumn : 8;
  const Geometry& g = p.geometry;

  const auto [group, split] = kShort ? Task{blockIdx.x, 0} : p.task(blockIdx.x);
  const ColumnWalk<R, kRows, kShort> walk(p, p.family, split);
  const int across = p.family.across.value;
  const int64_t first_row = group * (across * kWidth);
  const int rows = smaller<int64_t>(p.rows - first_row, across * kWidth);

  // Spare places repeat the last column, so that only the depth needs a mask.
  const auto row_address = p.rows_from<Element>(first_row);
  const auto column = [&](int i) {
    return reinterpret_cast<const Element*>(row_address(min(walk.x + i * across, rows - 1)));
  };
  const Element* address = column(0);
  int64_t offsets[kWidth] = {};
#pragma unroll
  for (int i = 1; i < kWidth; ++i) offsets[i] = column(i) - address;
  address += walk.first * g.reduce_stride;
  const int64_t stride = walk.step * g.reduce_stride;
  if (!begin_launch(p)) return;

  Acc totals[kWidth];
  combine_batches<R>(totals, walk.batches, [&](int batch, Acc(&accs)[kWidth]) {
    const int done = batch * kRows * walk.step, left = walk.left - done;
    Element loaded[kRows][kWidth];
#pragma unroll
    for (int row = 0; row < kRows; ++row, address += stride) {
      pin(address);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        loaded[row][i] = row * walk.step < left ? address[offsets[i]] : R::padding();
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Register<Element> down[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) down[row] = loaded[row][i];
      accs[i] = R::reduce(down, walk.first + done, walk.step);
    }
  });

  const int down = kShort ? 1 : p.family.down, pitch = across * kWidth | 1;
  if constexpr (kShort) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int row = walk.x + i * across;
      if (row < rows) p.store_result<R>(first_row + uint32_t(row), totals[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (walk.y < down) shared_memory<Acc>()[walk.y * pitch + walk.x + i * across] = totals[i];
    }
    finish_rows<R>(p, first_row, rows, split, down, pitch,
                   [](int row) { return shared_memory<Acc>() + row; });
  }
}

}  // namespace redux::cuda
