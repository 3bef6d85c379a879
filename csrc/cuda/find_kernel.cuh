#pragma once

#include "common/catalog.h"
#include "cuda/cluster_rows.cuh"
#include "cuda/columns.cuh"
#include "cuda/find_kernel.h"
#include "cuda/fold_alongside.cuh"
#include "cuda/long_rows.cuh"
#include "cuda/narrow_columns.cuh"
#include "cuda/scalar_columns.cuh"
#include "cuda/shifted_rows.cuh"
#include "cuda/short_rows.cuh"
#include "cuda/staged_columns.cuh"
#include "cuda/staged_runs.cuh"
#include "cuda/tiny_rows.cuh"

namespace redux::cuda {

template <class R>
auto kernel_for(ReduceKernel kernel) -> void (*)(ReduceParams) {
  constexpr bool kNarrow = sizeof(typename R::Element) < 4;
  switch (kernel) {
    case ReduceKernel::kTinyRows:
      return tiny_rows<R>;
    case ReduceKernel::kShortRows:
      return short_rows<R>;
    case ReduceKernel::kLongRows:
      return long_rows<R>;
    case ReduceKernel::kClusterRows:
      return cluster_rows<R>;
    case ReduceKernel::kShiftedRows:
      return shifted_rows<R, false>;
    case ReduceKernel::kRowsInRuns:
      return shifted_rows<R, true>;
    case ReduceKernel::kStagedRuns:
      if constexpr (R::kOrdered) return staged_runs<R>;
      break;
    case ReduceKernel::kColumns:
      return columns<R, true, false>;
    case ReduceKernel::kShortColumns:
      return columns<R, true, true>;
    case ReduceKernel::kColumnsShifted:
      if constexpr (kNarrow) return columns<R, false, false>;
      break;
    case ReduceKernel::kShortColumnsShifted:
      if constexpr (kNarrow) return columns<R, false, true>;
      break;
    case ReduceKernel::kColumnsScalar:
      return scalar_columns<R, false>;
    case ReduceKernel::kShortColumnsScalar:
      return scalar_columns<R, true>;
    case ReduceKernel::kNarrowColumns:
      return narrow_columns<R, false>;
    case ReduceKernel::kShortNarrowColumns:
      return narrow_columns<R, true>;
    case ReduceKernel::kStagedColumns:
      if constexpr (kNarrow) return staged_columns<R>;
      break;
    case ReduceKernel::kFold:
      return fold<typename R::Totals, false>;
    case ReduceKernel::kFoldAlongside:
      if constexpr (R::kOrdered) return fold_alongside<typename R::Totals>;
      break;
    case ReduceKernel::kFoldRest:
      if constexpr (R::kOrdered) return fold<typename R::Totals, true>;
      break;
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
