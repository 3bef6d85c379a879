// The two steps that surround cross-entropy's forward kernel on the CPU. The targets are checked
// before it, and the sum or the mean of the losses is taken after it.
#pragma once

#include <utility>

#include "common/rows/problem.h"
#include "cpu/convert.h"
#include "cpu/rows/sums.h"
#include "cpu/scratch.h"

namespace redux::cpu {

// Calls `run(rows, buffers)`, which writes a result for each row. For cross-entropy's forward pass
// it also takes those two steps. Returns null or an error message. A bad target is refused before
// anything is written.
template <class Real, class Run>
const char* with_losses_summed(rows::Rows rows, rows::Buffers<Real> buffers, Run run) {
  if (rows.formula != rows::Formula::kCrossEntropy || rows.backward) return run(rows, buffers);
  int64_t counted_rows = 0;
  for (const int64_t* target = buffers.target; target < buffers.target + rows.count; ++target) {
    if (*target == rows.ignore_index) continue;
    if (*target < 0 || *target >= rows.length) return "a target is out of bounds";
    ++counted_rows;
  }
  if (rows.reduction == rows::Reduction::kNone) return run(rows, buffers);

  // The rows' unrounded losses go to memory of our own, in place of the result.
  const auto losses = allocate<Real>(round_up(rows.count, kTreePadding));
  if (!losses) return kOutOfHostMemory;
  void* const out = std::exchange(buffers.out, losses.get());
  const Scalar out_dtype = std::exchange(rows.result, kDtype<Real>);
  if (const char* error = run(rows, buffers)) return error;
  // This is the order of docs/order.md: a binary tree over each kChunk losses, then left to right.
  Real total = 0;
  for (int64_t chunk = 0; chunk < rows.count; chunk += kChunk)
    total += tree_sum(&losses[chunk], std::min(kChunk, rows.count - chunk));
  if (rows.reduction == rows::Reduction::kMean) total /= Real(counted_rows);
  store_floats(&total, out_dtype, 1, out);
  return nullptr;
}

}  // namespace redux::cpu
