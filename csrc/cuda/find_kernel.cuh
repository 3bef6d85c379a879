#pragma once

#include "common/catalog.h"
#include "cuda/columns.cuh"
#include "cuda/find_kernel.h"
#include "cuda/fold.cuh"
#include "cuda/long_rows.cuh"
#include "cuda/narrow_columns.cuh"
#include "cuda/short_rows.cuh"
#include "cuda/tiny_rows.cuh"

namespace redux::cuda {

template <class R>
auto kernel_for(ReduceKernel kernel) -> void (*)(ReduceParams) {
  switch (kernel) {
    case ReduceKernel::kTinyRows:
      return tiny_rows<R>;
    case ReduceKernel::kShortRows:
      return short_rows<R, true>;
    case ReduceKernel::kShortRowsShifted:
      return short_rows<R, false>;
    case ReduceKernel::kLongRows:
      return long_rows<R, Row::kAligned>;
    case ReduceKernel::kLongRowsShifted:
      return long_rows<R, Row::kShifted>;
    case ReduceKernel::kLongRowsInRuns:
      return long_rows<R, Row::kInRuns>;
    case ReduceKernel::kColumns:
      return columns<R, Column::kAligned>;
    case ReduceKernel::kColumnsShifted:
      return columns<R, Column::kShifted>;
    case ReduceKernel::kColumnsScalar:
      return columns<R, Column::kScalar>;
    case ReduceKernel::kNarrowColumns:
      return narrow_columns<R>;
    case ReduceKernel::kFold:
      return fold<typename R::Totals>;
  }
  return nullptr;
}

template <class Element>
const void* find_kernel(ReduceKernel kernel, const Recipe& recipe) {
  return visit_reducer<Element>(recipe, [kernel](auto tag) -> const void* {
    return reinterpret_cast<const void*>(kernel_for<typename decltype(tag)::type>(kernel));
  });
}

}  // namespace redux::cuda
