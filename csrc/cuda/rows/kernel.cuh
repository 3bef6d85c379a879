// Runs a formula on one of the classes that hold a row, and lists the instances.
#pragma once

#include "cuda/rows/long_row.cuh"
#include "cuda/rows/row.cuh"
#include "cuda/rows/strip.cuh"

namespace redux::cuda {

template <class Program, class Holder>
__global__ void __launch_bounds__(kMaxRowThreads, Holder::kBlocksPerMultiprocessor)
    row_kernel(const __grid_constant__ RowArgs<typename Holder::Params> args) {
  Holder row(args);
  do Program::run(row);
  while (row.next());
}

template <class Program, class In, class Out>
const void* row_kernel_for(RowsKernel kernel) {
  switch (kernel) {
    case RowsKernel::kRow:
      return reinterpret_cast<const void*>(row_kernel<Program, Row<Program, In, Out>>);
    case RowsKernel::kLongRow:
      return reinterpret_cast<const void*>(row_kernel<Program, LongRow<Program, In, Out>>);
    case RowsKernel::kStrip:
      return reinterpret_cast<const void*>(row_kernel<Program, Strip<Program, In, Out>>);
  }
  return nullptr;
}

// Only a softmax writes rows of another dtype: its forward may widen, and then its backward
// narrows.
template <class In>
const void* find_rows_kernel(RowsKernel kernel, const rows::Rows& rows) {
  return visit_program(rows, [&](auto program) {
    using Program = decltype(program);
    if constexpr (Program::kSoftmax && Program::kBackward && sizeof(In) == 4) {
      if (rows.result == Scalar::kF16) return row_kernel_for<Program, In, Half>(kernel);
      if (rows.result == Scalar::kBF16) return row_kernel_for<Program, In, BFloat16>(kernel);
    } else if constexpr (Program::kSoftmax && !Program::kBackward) {
      if (rows.result == Scalar::kF32) return row_kernel_for<Program, In, float>(kernel);
    }
    return row_kernel_for<Program, In, In>(kernel);
  });
}

}  // namespace redux::cuda
