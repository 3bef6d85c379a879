// The general launcher of the row operators on the CPU. It shares the rows among torch's threads,
// and each thread takes its rows one by one through the Row of row.h.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as a few passes over
// a row. A Row class holds the data between those passes, and formulas.h says what its public
// methods do. `Passes` is the formula.
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum.
#pragma once

#include "cpu/rows/columns.h"
#include "cpu/rows/losses.h"
#include "cpu/rows/row.h"
#include "cpu/scratch.h"

namespace redux::cpu {

// With this many groups of rows per thread, it matters little if some threads get one more.
constexpr int64_t kGroupsPerThread = 16;
// A strip of columns has about this many elements, so that it stays in the cache.
constexpr int64_t kStripElements = 1 << 18;

// Threads take whole groups of rows. Where a norm's parameters need gradients, a group is an
// aligned power of two of rows, so that its sum is a subtree, and the number of threads changes no
// bit. Otherwise a group is a single row.
template <class Real>
struct RowGroups {
  const rows::Rows& rows;
  const rows::Buffers<Real>& buffers;
  int64_t group_rows, subtree_width;
  Real* subtrees;  // Each group's sum, or null if there are no such gradients.
};

// Runs groups `begin` to `end`. `workspace` is this thread's, of the size that Row asks for.
template <class Passes, class In, class Real = typename Passes::Real>
REDUX_INLINE void run_groups(const RowGroups<Real>* groups, int64_t begin, int64_t end,
                             Real* workspace) {
  Row<Passes, In> row(groups->rows, groups->buffers, workspace);
  for (int64_t group = begin; group < end; ++group) {
    row.run(group * groups->group_rows,
            std::min((group + 1) * groups->group_rows, groups->rows.count),
            groups->subtrees ? groups->subtrees + group * groups->subtree_width : nullptr);
  }
}

// Transposes a strip, which is a few neighbouring columns, into rows of floats. It runs the formula
// on those, and transposes the results back. The rows lie `stride` elements apart in the workspace,
// after the Row's own part of it.
template <class Passes, class Real>
void run_strip(const ColumnStrip& strip, rows::Buffers<Real> buffers, int64_t stride,
               Real* workspace) {
  rows::Rows rows = strip.rows;
  Real* const x = workspace + Row<Passes, Real>::workspace_size(rows.length, /*group_rows=*/1);
  Real* const grad = x + strip.count * stride;
  Real* const out = grad + strip.count * stride;
  strip.gather(buffers.input, x, stride);
  if constexpr (Passes::kReadsGrad) strip.gather(buffers.grad, grad, stride);

  // From here on, `rows` and `buffers` describe the transposed strip.
  void* const result = buffers.out;
  rows.count = strip.count, rows.element = kDtype<Real>;
  rows.input_stride = rows.grad_stride = stride;
  buffers.input = x, buffers.grad = grad;
  if (buffers.row_grad) buffers.row_grad += strip.first;
  if (buffers.target) buffers.target += strip.first;
  if constexpr (Passes::kWritesRow) {
    buffers.out = out, rows.result = kDtype<Real>;
  } else {
    buffers.out = static_cast<char*>(result) + strip.first * size_of(rows.result);
  }
  const RowGroups<Real> one_group{rows, buffers, strip.count, /*subtree_width=*/0,
                                  /*subtrees=*/nullptr};
  // `widest` picks the copy of a function that is compiled for the best SIMD instructions here.
  widest<run_groups<Passes, Real>>()(&one_group, /*begin=*/0, /*end=*/1, workspace);
  if constexpr (Passes::kWritesRow) strip.scatter(out, rows.length, result);
}

// Runs the formula down the columns of an (outer, length, inner) tensor. Threads take strips.
template <class Passes, class Real>
const char* run_columns(const rows::Rows& rows, const rows::Buffers<Real>& buffers) {
  int64_t width = std::clamp(kStripElements / rows.length, kMinStripColumns, kMaxStripColumns);
  // A strip that consists of whole (length, inner) matrices is contiguous, so those are preferred.
  if (rows.inner <= kMaxStripColumns) width = std::max(width - width % rows.inner, rows.inner);
  width = std::min(width, rows.count);
  // The stride is an odd multiple of kBlock, so that the rows do not compete for a few cache sets.
  const int64_t stride = padded(rows.length) | kBlock;
  const auto work = [&](int64_t begin, int64_t end, Real* workspace) {
    for (int64_t first = begin * width; first < end * width; first += width) {
      const ColumnStrip strip{rows, first, std::min(width, rows.count - first)};
      run_strip<Passes>(strip, buffers, stride, workspace);
    }
  };
  const int64_t floats =
      Row<Passes, Real>::workspace_size(rows.length, /*group_rows=*/1) + 3 * width * stride;
  return with_scratch<Real>(ceil_div(rows.count, width), width * rows.length, floats, work);
}

// Runs the formula on contiguous rows. Threads take groups of rows. For the gradients of a norm's
// parameters, the groups' sums are then added up.
template <class Passes, class Real>
const char* run_rows(const rows::Rows& rows, const rows::Buffers<Real>& buffers) {
  // A group norm's Row writes each sample's sums itself.
  const bool sums_rows = rows.parameter_grads && rows.formula != rows::Formula::kGroupNorm;
  int64_t group_rows = 1;
  if (sums_rows) {
    const int64_t max_groups = thread_count() > 1 ? kGroupsPerThread * thread_count() : 1;
    while (group_rows < kChunk && group_rows * max_groups < rows.count) group_rows *= 2;
  }
  const int64_t count = ceil_div(rows.count, group_rows);
  const int64_t width = Passes::kParameterGrads * padded(rows.length);
  const auto subtrees = allocate<Real>(sums_rows ? count * width : kBlock);
  if (!subtrees) return kOutOfHostMemory;
  const RowGroups<Real> groups{rows, buffers, group_rows, width,
                               sums_rows ? subtrees.get() : nullptr};

  auto run = widest<run_groups<Passes, Real>>();
  if constexpr (std::is_same_v<Real, float>) {
    // Widening a bfloat16 is so cheap that each pass does it, and no converted copy is made.
    if (rows.element == Scalar::kBF16 && rows.length >= kBlock)
      run = widest<run_groups<Passes, BFloat16>>();
  }
  const char* error = with_scratch<Real>(
      count, group_rows * rows.length, Row<Passes, Real>::workspace_size(rows.length, group_rows),
      [&](int64_t begin, int64_t end, Real* workspace) { run(&groups, begin, end, workspace); });
  if (error || !sums_rows) return error;

  error = sum_subtrees(subtrees.get(), count, width, kChunk / group_rows);
  for (int which = 0; which < Passes::kParameterGrads; ++which) {
    std::copy_n(&subtrees[which * padded(rows.length)], rows.length,
                buffers.parameter_grads + which * rows.length);
  }
  return error;
}

// `Real` is the type of the arithmetic. Returns null, or an error.
template <class Real>
const char* launch_rows(const rows::Rows& problem, void* const* addresses, void* /*stream*/) {
  const auto run = [](const rows::Rows& rows, const rows::Buffers<Real>& buffers) {
    return rows::visit_passes<Real>(rows, [&](auto passes) {
      using Passes = decltype(passes);
      return rows.inner > 1 ? run_columns<Passes>(rows, buffers) : run_rows<Passes>(rows, buffers);
    });
  };
  return with_losses_summed(problem, rows::Buffers<Real>(addresses), run);
}

}  // namespace redux::cpu
