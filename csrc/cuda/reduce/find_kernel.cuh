// The list of all reduction kernels. Each file under instances/ includes it, and so compiles every
// kernel for every reducer of one element type. A reducer is the code for one operation, such as a
// sum of squares, and common/catalog.h lists them. It is ordered if its bits depend on the order of
// combining, as for a sum of floats.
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
#include "cuda/reduce/strided.cuh"
#include "cuda/reduce/tiny_rows.cuh"

namespace redux::cuda {

template <class Args>
CompiledKernel compiled(void (*function)(Args)) {
  return {reinterpret_cast<const void*>(function), sizeof(Args)};
}

// Returns the kernel for reducer R, or a null function for a combination that is never launched.
template <class R>
CompiledKernel kernel_for(ReduceKernel kernel) {
  constexpr bool kNarrow = sizeof(typename R::Element) < 4;
  switch (kernel) {
    case ReduceKernel::kTinyRows:
      return compiled(tiny_rows<R>);
    case ReduceKernel::kShortRows:
      return compiled(short_rows<R>);
    case ReduceKernel::kFewRows:
      return compiled(few_rows<R>);
    case ReduceKernel::kLongRows:
      return compiled(long_rows<R>);
    case ReduceKernel::kClusterRows:
      return compiled(cluster_rows<R>);
    case ReduceKernel::kShiftedRows:
      return compiled(shifted_rows<R, /*kInRuns=*/false>);
    case ReduceKernel::kRowsInRuns:
      return compiled(shifted_rows<R, /*kInRuns=*/true>);
    case ReduceKernel::kColumns:
      return compiled(columns<R, /*kAligned=*/true, /*kShort=*/false>);
    case ReduceKernel::kShortColumns:
      return compiled(columns<R, /*kAligned=*/true, /*kShort=*/true>);
    case ReduceKernel::kColumnsShifted:
      if constexpr (kNarrow) return compiled(columns<R, /*kAligned=*/false, /*kShort=*/false>);
      break;
    case ReduceKernel::kShortColumnsShifted:
      if constexpr (kNarrow) return compiled(columns<R, /*kAligned=*/false, /*kShort=*/true>);
      break;
    case ReduceKernel::kColumnsScalar:
      return compiled(scalar_columns<R, /*kShort=*/false>);
    case ReduceKernel::kShortColumnsScalar:
      return compiled(scalar_columns<R, /*kShort=*/true>);
    case ReduceKernel::kNarrowColumns:
      return compiled(narrow_columns<R, /*kShort=*/false>);
    case ReduceKernel::kShortNarrowColumns:
      return compiled(narrow_columns<R, /*kShort=*/true>);
    case ReduceKernel::kStagedColumns:
      if constexpr (kNarrow) return compiled(staged_columns<R>);
      break;
    case ReduceKernel::kStridedAlong:
      return compiled(strided<R, Walk::kAlong>);
    case ReduceKernel::kStridedAcross:
      return compiled(strided<R, Walk::kAcross>);
    case ReduceKernel::kStridedTransposed:
      if constexpr (R::kOrdered) return compiled(strided<R, Walk::kTransposed>);
      break;
    case ReduceKernel::kFold:
      return compiled(fold<typename R::Totals, /*kResumes=*/false>);
    case ReduceKernel::kConcurrentFold:
      if constexpr (R::kOrdered) return compiled(concurrent_fold<typename R::Totals>);
      break;
    case ReduceKernel::kFoldRest:
      if constexpr (R::kOrdered) return compiled(fold<typename R::Totals, /*kResumes=*/true>);
      break;
  }
  return {};
}

template <class Element>
CompiledKernel find_kernel_of(ReduceKernel kernel, const Recipe& recipe) {
  return visit_reducer<Element>(
      recipe, [kernel](auto tag) { return kernel_for<typename decltype(tag)::type>(kernel); });
}

}  // namespace redux::cuda
