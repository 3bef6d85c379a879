// The kernel of the CUDA row operators, and the choice among its instances. `Passes` is a formula
// of common/rows/formulas.h: one operator, such as softmax, written as a few passes over a row.
// `Holder` is the class that holds the row between those passes: Row, LongRow or Strip, which
// params.h compares.
#pragma once

#include "cuda/rows/long_row.cuh"
#include "cuda/rows/row.cuh"
#include "cuda/rows/strip.cuh"

namespace redux::cuda {

// `Holder` says how the threads share the rows. Its constructor starts to load this thread's first
// row, and `next` moves on to any further one.
template <class Passes, class Holder>
__global__ void __launch_bounds__(kMaxRowThreads, Holder::kBlocksPerMultiprocessor)
    row_kernel(const __grid_constant__ RowArgs<typename Holder::Params> args) {
  Holder row(args);
  do Passes::run(row);
  while (row.next());
}

template <class Passes, class In, class Out>
const void* row_kernel_for(RowsKernel kernel) {
  switch (kernel) {
    case RowsKernel::kRow:
      return reinterpret_cast<const void*>(row_kernel<Passes, Row<Passes, In, Out>>);
    case RowsKernel::kLongRow:
      return reinterpret_cast<const void*>(row_kernel<Passes, LongRow<Passes, In, Out>>);
    case RowsKernel::kStrip:
      return reinterpret_cast<const void*>(row_kernel<Passes, Strip<Passes, In, Out>>);
  }
  return nullptr;
}

// Returns the kernel for these rows' formula and dtypes. Rows are written in the input's dtype,
// except by the softmaxes. Their forward pass may write float32 for a 16-bit input, and their
// backward pass then reads float32 and writes 16 bits.
template <class In>
const void* find_rows_kernel(RowsKernel kernel, const rows::Rows& rows) {
  return visit_passes(rows, [&](auto passes) {
    using Passes = decltype(passes);
    if constexpr (Passes::kSoftmax && Passes::kBackward && sizeof(In) == 4) {
      if (rows.result == Scalar::kF16) return row_kernel_for<Passes, In, Half>(kernel);
      if (rows.result == Scalar::kBF16) return row_kernel_for<Passes, In, BFloat16>(kernel);
    } else if constexpr (Passes::kSoftmax && !Passes::kBackward) {
      if (rows.result == Scalar::kF32) return row_kernel_for<Passes, In, float>(kernel);
    }
    return row_kernel_for<Passes, In, In>(kernel);
  });
}

}  // namespace redux::cuda
