#pragma once

#include "common/catalog.h"
#include "cuda/reduce/cluster_rows.cuh"
#include "cuda/reduce/columns.cuh"
#include "cuda/reduce/concurrent_fold.cuh"
#include "cuda/reduce/few_rows.cuh"
#include "cuda/reduce/find_kernel.h"
#include "cuda/reduce/long_rows.cuh"
#include "cuda/reduce/narrow_columns.cuh"
#include "cuda/reduce/scalar_columns.cuh"
#include "cuda/reduce/shifted_rows.cuh"
#include "cuda/reduce/short_rows.cuh"
#include "cuda/reduce/staged_columns.cuh"
#include "cuda/reduce/staged_runs.cuh"
#include "cuda/reduce/strided.cuh"
#include "cuda/reduce/tiny_rows.cuh"

namespace redux::cuda {

template <class Args>
FoundKernel found(void (*function)(Args)) {
  return {reinterpret_cast<const void*>(function), sizeof(Args)};
}

template <class R>
FoundKernel kernel_for(ReduceKernel kernel) {
  constexpr bool kNarrow = sizeof(typename R::Element) < 4;
  switch (kernel) {
    case ReduceKernel::kTinyRows:
      return found(tiny_rows<R>);
    case ReduceKernel::kShortRows:
      return found(short_rows<R>);
    case ReduceKernel::kFewRows:
      return found(few_rows<R>);
    case ReduceKernel::kLongRows:
      return found(long_rows<R>);
    case ReduceKernel::kClusterRows:
      return found(cluster_rows<R>);
    case ReduceKernel::kShiftedRows:
      return found(shifted_rows<R, false>);
    case ReduceKernel::kRowsInRuns:
      return found(shifted_rows<R, true>);
    case ReduceKernel::kStagedRuns:
      if constexpr (R::kOrdered) return found(staged_runs<R>);
      break;
    case ReduceKernel::kColumns:
      return found(columns<R, true, false>);
    case ReduceKernel::kShortColumns:
      return found(columns<R, true, true>);
    case ReduceKernel::kColumnsShifted:
      if constexpr (kNarrow) return found(columns<R, false, false>);
      break;
    case ReduceKernel::kShortColumnsShifted:
      if constexpr (kNarrow) return found(columns<R, false, true>);
      break;
    case ReduceKernel::kColumnsScalar:
      return found(scalar_columns<R, false>);
    case ReduceKernel::kShortColumnsScalar:
      return found(scalar_columns<R, true>);
    case ReduceKernel::kNarrowColumns:
      return found(narrow_columns<R, false>);
    case ReduceKernel::kShortNarrowColumns:
      return found(narrow_columns<R, true>);
    case ReduceKernel::kStagedColumns:
      if constexpr (kNarrow) return found(staged_columns<R>);
      break;
    case ReduceKernel::kStridedAlong:
      return found(strided<R, Walk::kAlong>);
    case ReduceKernel::kStridedAcross:
      return found(strided<R, Walk::kAcross>);
    case ReduceKernel::kStridedTransposed:
      if constexpr (R::kOrdered) return found(strided<R, Walk::kTransposed>);
      break;
    case ReduceKernel::kFold:
      return found(fold<typename R::Totals, false>);
    case ReduceKernel::kConcurrentFold:
      if constexpr (R::kOrdered) return found(concurrent_fold<typename R::Totals>);
      break;
    case ReduceKernel::kFoldRest:
      if constexpr (R::kOrdered) return found(fold<typename R::Totals, true>);
      break;
  }
  return {};
}

template <class Element>
FoundKernel find_kernel_of(ReduceKernel kernel, const Recipe& recipe) {
  return visit_reducer<Element>(
      recipe, [kernel](auto tag) { return kernel_for<typename decltype(tag)::type>(kernel); });
}

}  // namespace redux::cuda
