// Shares the rows of a row operator among the CPU's threads.
#pragma once

#include "cpu/room.h"
#include "cpu/rows/columns.h"
#include "cpu/rows/losses.h"
#include "cpu/rows/row.h"

namespace redux::cpu {

// Enough that an odd one out costs a thread little.
constexpr int64_t kGroupsPerThread = 16;
// Longer columns get narrower strips, to stay in the cache.
constexpr int64_t kStripElements = 1 << 18;

// A group is an aligned power of two of rows: a subtree of the parameters' gradients.
template <class Real>
struct Job {
  const rows::Rows& p;
  const rows::BuffersOf<Real>& at;
  int64_t group, subtree_width;
  Real* subtrees;
};

template <class Program, class In, class Real = typename Program::Real>
REDUX_INLINE void run_groups(const Job<Real>* job, int64_t begin, int64_t end, Real* room) {
  Row<Program, In> row(job->p, job->at, room);
  for (int64_t at = begin; at < end; ++at) {
    row.run(at * job->group, std::min((at + 1) * job->group, job->p.count),
            job->subtrees ? job->subtrees + at * job->subtree_width : nullptr);
  }
}

// Transposes the columns into rows of floats, `stride` apart after the row's own room, and back.
template <class Program, class Real>
void run_strip(const Columns& strip, rows::BuffersOf<Real> at, int64_t stride, Real* room) {
  rows::Rows p = strip.p;
  Real* const x = room + Row<Program, Real>::room_for(p.length, 1);
  Real* const grad = x + strip.count * stride;
  Real* const out = grad + strip.count * stride;
  strip.gather(at.input, x, stride);
  if constexpr (Program::kReadsGrad) strip.gather(at.grad, grad, stride);

  void* const result = at.out;
  p.count = strip.count, p.element = kDtype<Real>, p.input_stride = p.grad_stride = stride;
  at.input = x, at.grad = grad;
  if (at.row_grad) at.row_grad += strip.first;
  if (at.target) at.target += strip.first;
  if constexpr (Program::kWritesRow) {
    at.out = out, p.result = kDtype<Real>;
  } else {
    at.out = static_cast<char*>(result) + strip.first * size_of(p.result);
  }
  const Job<Real> job{p, at, strip.count, 0, nullptr};
  widest<run_groups<Program, Real>>()(&job, 0, 1, room);
  if constexpr (Program::kWritesRow) strip.scatter(out, p.length, result);
}

template <class Program, class Real>
const char* run_columns(const rows::Rows& p, const rows::BuffersOf<Real>& at) {
  int64_t width = std::clamp(kStripElements / p.length, kNarrowestStrip, kWidestStrip);
  // Whole lines are contiguous.
  if (p.inner <= kWidestStrip) width = std::max(width - width % p.inner, p.inner);
  width = std::min(width, p.count);
  // Odd in blocks, so that a strip's rows do not compete for a few sets of the cache.
  const int64_t stride = padded(p.length) | kBlock;
  const auto work = [&](int64_t begin, int64_t end, Real* room) {
    for (int64_t first = begin * width; first < end * width; first += width) {
      run_strip<Program>({p, first, std::min(width, p.count - first)}, at, stride, room);
    }
  };
  const int64_t floats = Row<Program, Real>::room_for(p.length, 1) + 3 * width * stride;
  return with_room<Real>(ceil_div(p.count, width), width * p.length, floats, work);
}

template <class Program, class Real>
const char* run_all(const rows::Rows& p, const rows::BuffersOf<Real>& at) {
  if (p.inner > 1) return run_columns<Program>(p, at);
  Job<Real> job{p, at, 1, Program::kParameterGrads * padded(p.length), nullptr};
  const bool sums_rows = at.parameter_grads && p.formula != rows::Formula::kGroupNorm;
  if (sums_rows) {
    const int64_t most_groups = thread_count() > 1 ? kGroupsPerThread * thread_count() : 1;
    while (job.group < kChunk && job.group * most_groups < p.count) job.group *= 2;
  }
  const int64_t groups = ceil_div(p.count, job.group);
  const auto subtrees = allocate<Real>(sums_rows ? groups * job.subtree_width : kBlock);
  if (!subtrees) return kOutOfHostMemory;
  if (sums_rows) job.subtrees = subtrees.get();

  auto run = widest<run_groups<Program, Real>>();
  if constexpr (std::is_same_v<Real, float>) {
    if (p.element == Scalar::kBF16 && p.length >= kBlock)
      run = widest<run_groups<Program, BFloat16>>();
  }
  const char* error = with_room<Real>(
      groups, job.group * p.length, Row<Program, Real>::room_for(p.length, job.group),
      [&](int64_t begin, int64_t end, Real* room) { run(&job, begin, end, room); });
  if (error || !sums_rows) return error;

  error = sum_subtrees(job.subtrees, groups, job.subtree_width, kChunk / job.group);
  for (int which = 0; which < Program::kParameterGrads; ++which) {
    std::copy_n(job.subtrees + which * padded(p.length), p.length,
                at.parameter_grads + which * p.length);
  }
  return error;
}

template <class Real>
const char* run_rows_in(const rows::Rows& p, void* const* buffers) {
  return with_losses_summed<Real>(p, {p.places, buffers}, [](const auto& each, const auto& at) {
    return rows::visit_program<Real>(
        each, [&](auto program) { return run_all<decltype(program)>(each, at); });
  });
}

}  // namespace redux::cpu
