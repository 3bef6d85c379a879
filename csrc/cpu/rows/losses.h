// What cross-entropy does around its rows on the CPU: it checks the targets, and sums the losses.
#pragma once

#include <utility>

#include "common/rows/problem.h"
#include "cpu/convert.h"
#include "cpu/room.h"
#include "cpu/rows/sums.h"

namespace redux::cpu {

// `run(rows, buffers)` gives a result for each row. Any other operator is only passed on to it.
template <class Real, class Run>
const char* with_losses_summed(rows::Rows p, rows::BuffersOf<Real> at, Run run) {
  if (p.formula != rows::Formula::kCrossEntropy || p.backward) return run(p, at);
  int64_t counted = 0;
  for (const int64_t* target = at.target; target < at.target + p.count; ++target) {
    if (*target == p.ignore_index) continue;
    if (*target < 0 || *target >= p.length) return "a target is out of bounds";
    ++counted;
  }
  if (p.reduction == rows::Reduction::kNone) return run(p, at);

  const auto losses = allocate<Real>(round_up(p.count, kTreeStep));
  if (!losses) return kOutOfHostMemory;
  void* const out = std::exchange(at.out, losses.get());
  const Scalar dtype = std::exchange(p.result, kDtype<Real>);
  if (const char* error = run(p, at)) return error;
  Real total = 0;
  for (int64_t chunk = 0; chunk < p.count; chunk += kChunk)
    total += tree(&losses[chunk], std::min(kChunk, p.count - chunk));
  if (p.reduction == rows::Reduction::kMean) total /= Real(counted);
  store_floats(&total, dtype, 1, out);
  return nullptr;
}

}  // namespace redux::cpu
