// Row operators on the CPU: shares the rows among threads.
#include "cpu/room.h"
#include "cpu/rows/columns.h"
#include "cpu/rows/params.h"
#include "cpu/rows/row.h"

namespace redux::cpu {
namespace {

// Enough that an odd one out costs a thread little.
constexpr int64_t kGroupsPerThread = 16;
// Longer columns get narrower strips, to stay in the cache.
constexpr int64_t kStripElements = 1 << 18;

// A group is an aligned power of two of rows: a subtree of the parameters' gradients.
struct Job {
  const rows::Rows& p;
  const rows::Buffers& at;
  int64_t group, subtree_width;
  float* subtrees;
};

template <class Program, class In>
REDUX_INLINE void run_groups(const Job* job, int64_t begin, int64_t end, float* room) {
  Row<Program, In> row(job->p, job->at, room);
  for (int64_t at = begin; at < end; ++at) {
    row.run(at * job->group, std::min((at + 1) * job->group, job->p.count),
            job->subtrees ? job->subtrees + at * job->subtree_width : nullptr);
  }
}

// Transposes the columns into rows of floats, `stride` apart after the row's own room, and back.
template <class Program>
void run_strip(const Columns& strip, rows::Buffers at, int64_t stride, float* room) {
  rows::Rows p = strip.p;
  float* const x = room + Row<Program, float>::room_for(p.length, 1);
  float* const grad = x + strip.count * stride;
  float* const out = grad + strip.count * stride;
  strip.gather(at.input, x, stride);
  if constexpr (Program::kReadsGrad) strip.gather(at.grad, grad, stride);

  void* const result = at.out;
  p.count = strip.count, p.element = Scalar::kF32, p.input_stride = p.grad_stride = stride;
  at.input = x, at.grad = grad;
  if (at.row_grad) at.row_grad += strip.first;
  if (at.target) at.target += strip.first;
  if constexpr (Program::kWritesRow) {
    at.out = out, p.result = Scalar::kF32;
  } else {
    at.out = static_cast<char*>(result) + strip.first * size_of(p.result);
  }
  const Job job{p, at, strip.count, 0, nullptr};
  widest<run_groups<Program, float>>()(&job, 0, 1, room);
  if constexpr (Program::kWritesRow) strip.scatter(out, p.length, result);
}

template <class Program>
const char* run_columns(const rows::Rows& p, const rows::Buffers& at) {
  int64_t width = std::clamp(kStripElements / p.length, kNarrowestStrip, kWidestStrip);
  // Whole lines are contiguous.
  if (p.inner <= kWidestStrip) width = std::max(width - width % p.inner, p.inner);
  width = std::min(width, p.count);
  // Odd in blocks, so that a strip's rows do not compete for a few sets of the cache.
  const int64_t stride = padded(p.length) | kBlock;
  const auto work = [&](int64_t begin, int64_t end, float* room) {
    for (int64_t first = begin * width; first < end * width; first += width) {
      run_strip<Program>({p, first, std::min(width, p.count - first)}, at, stride, room);
    }
  };
  const int64_t floats = Row<Program, float>::room_for(p.length, 1) + 3 * width * stride;
  return with_room<float>(ceil_div(p.count, width), width * p.length, floats, work);
}

template <class Program>
const char* run_all(const rows::Rows& p, const rows::Buffers& at) {
  if (p.inner > 1) return run_columns<Program>(p, at);
  Job job{p, at, 1, Program::kParameterGrads * padded(p.length), nullptr};
  if (at.parameter_grads) {
    const int64_t most_groups = thread_count() > 1 ? kGroupsPerThread * thread_count() : 1;
    while (job.group < kChunk && job.group * most_groups < p.count) job.group *= 2;
  }
  const int64_t groups = ceil_div(p.count, job.group);
  const auto subtrees = allocate<float>(at.parameter_grads ? groups * job.subtree_width : kBlock);
  if (!subtrees) return kOutOfHostMemory;
  if (at.parameter_grads) job.subtrees = subtrees.get();

  const auto run = p.element == Scalar::kBF16 && p.length >= kBlock
                       ? widest<run_groups<Program, BFloat16>>()
                       : widest<run_groups<Program, float>>();
  const char* error = with_room<float>(
      groups, job.group * p.length, Row<Program, float>::room_for(p.length, job.group),
      [&](int64_t begin, int64_t end, float* room) { run(&job, begin, end, room); });
  if (error || !at.parameter_grads) return error;

  error = sum_subtrees(job.subtrees, groups, job.subtree_width, kChunk / job.group);
  for (int which = 0; which < Program::kParameterGrads; ++which) {
    std::copy_n(job.subtrees + which * padded(p.length), p.length,
                at.parameter_grads + which * p.length);
  }
  return error;
}

const char* run_rows(const RowsParams& params, void* const* buffers, void*) {
  const rows::Buffers at(params.rows.places, buffers);
  return visit_program(params.rows,
                       [&](auto program) { return run_all<decltype(program)>(params.rows, at); });
}

const RegisterLauncher launcher("rows", unpacking<RowsParams, run_rows>);

}  // namespace
}  // namespace redux::cpu
