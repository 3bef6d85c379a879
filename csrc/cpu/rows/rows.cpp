// Row operators on the CPU: shares the rows among threads.
#include <atomic>
#include <cstdlib>
#include <memory>

#include "cpu/rows/params.h"
#include "cpu/rows/row.h"

namespace redux::cpu {
namespace {

// Enough that an odd one out costs a thread little.
constexpr int64_t kGroupsPerThread = 16;

// Whole blocks, which start at cache lines. Null if there is no memory.
auto allocate(int64_t floats) {
  void* const memory = std::aligned_alloc(kBlock * sizeof(float), floats * sizeof(float));
  return std::unique_ptr<float[], void (*)(void*)>(static_cast<float*>(memory), std::free);
}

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

template <class Program>
const char* run_all(const rows::Rows& p, const rows::Buffers& at) {
  Job job{p, at, 1, Program::kParameterGrads * padded(p.length), nullptr};
  if (at.parameter_grads) {
    const int64_t most_groups = thread_count() > 1 ? kGroupsPerThread * thread_count() : 1;
    while (job.group < kChunk && job.group * most_groups < p.count) job.group *= 2;
  }
  const int64_t groups = ceil_div(p.count, job.group);
  const auto subtrees = allocate(at.parameter_grads ? groups * job.subtree_width : kBlock);
  if (!subtrees) return kOutOfHostMemory;
  if (at.parameter_grads) job.subtrees = subtrees.get();

  const auto run = p.element == Scalar::kBF16 && p.length >= kBlock
                       ? widest<run_groups<Program, BFloat16>>()
                       : widest<run_groups<Program, float>>();
  std::atomic<bool> out_of_memory{false};
  const char* error = parallel_for(groups, job.group * p.length, [&](int64_t begin, int64_t end) {
    const auto room = allocate(Row<Program, float>::room_for(p.length, job.group));
    if (!room) return void(out_of_memory = true);
    run(&job, begin, end, room.get());
  });
  if (out_of_memory) return kOutOfHostMemory;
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
