// The one CUDA kernel of the row operators, and its instances.
#pragma once

#include "cuda/rows/row.cuh"

namespace redux::cuda {

// Two blocks leave a thread 64 registers, which a norm's backward would overflow.
template <class Program, class In, class Out, RowsKernel kKernel>
__global__ void __launch_bounds__(kMaxRowThreads, Program::kParameterGrads ? 1 : 2)
    row_kernel(const __grid_constant__ RowsArgs args) {
  using ThisRow = Row<Program, In, Out, kKernel>;
  // Apart from the row, which could not stay in registers beside an array that is indexed.
  typename ThisRow::Stack::Memory memory[Program::kParameterGrads == 2 ? 2 : 1];
  ThisRow row(args, memory);
  do Program::run(row);
  while (row.next());
}

template <class Program, class In, class Out>
const void* row_kernel_for(RowsKernel kernel) {
  switch (kernel) {
    case RowsKernel::kAligned:
      return reinterpret_cast<const void*>(row_kernel<Program, In, Out, RowsKernel::kAligned>);
    case RowsKernel::kShifted:
      return reinterpret_cast<const void*>(row_kernel<Program, In, Out, RowsKernel::kShifted>);
    case RowsKernel::kStreamed:
      return reinterpret_cast<const void*>(row_kernel<Program, In, Out, RowsKernel::kStreamed>);
  }
  return nullptr;
}

// Only a softmax writes rows of another dtype: its forward may widen, and then its backward
// narrows.
template <class In>
const void* find_rows_kernel(const RowsParams& params) {
  return visit_program(params.rows, [&](auto program) {
    using Program = decltype(program);
    const Scalar result = params.rows.result;
    if constexpr (Program::kSoftmax && Program::kBackward && sizeof(In) == 4) {
      if (result == Scalar::kF16) return row_kernel_for<Program, In, Half>(params.kernel);
      if (result == Scalar::kBF16) return row_kernel_for<Program, In, BFloat16>(params.kernel);
    } else if constexpr (Program::kSoftmax && !Program::kBackward) {
      if (result == Scalar::kF32) return row_kernel_for<Program, In, float>(params.kernel);
    }
    return row_kernel_for<Program, In, In>(params.kernel);
  });
}

}  // namespace redux::cuda
