// Computes `group_reduce` without sorting the index. The input is seen as (outer, length, inner),
// and each thread takes whole lines, input[o, :, i]. The element at position p belongs to the group
// index[p].
//
// A thread reads its line once, in order, and keeps a running state for each group. For a float sum
// or product, whose bits depend on the order (`kOrdered`), that state is a partly built summation
// tree (open_trees.h). For any other reduction it is a plain total.
#include "common/catalog.h"
#include "cpu/groups/open_trees.h"
#include "cpu/groups/params.h"
#include "cpu/reduce/loops.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

// How many elements are lifted, which means converted to accumulators, in one call.
constexpr int64_t kLiftedAtOnce = 1024;

// Reduces every line. The index must be in bounds. Returns null, or an error message.
template <class Combiner>
const char* stream_lines(const GroupParams& params, const char* input, const int64_t* index,
                         void* out) {
  using Acc = typename Combiner::Acc;
  const Loops loops = find_loops(params.recipe);
  const Lines& lines = params.lines;
  const Bands bands(lines, /*max_width=*/1);  // Each band is one line.
  const int64_t groups = params.groups;
  const int64_t scratch_bytes =
      Combiner::kOrdered ? OpenTrees<Combiner>::scratch_bytes(groups) : groups * sizeof(Acc);
  const auto reduce_line = [&](int64_t line, char* scratch) {
    // Calls `visit(group, lifted value)` for each element of the line, in order.
    const auto for_each_value = [&](auto visit) {
      Acc values[kLiftedAtOnce];
      for (int64_t first = 0; first < lines.length; first += kLiftedAtOnce) {
        const int64_t count = std::min(kLiftedAtOnce, lines.length - first);
        const int64_t offset = bands[line].input_offset(lines) + first * lines.stride;
        loops.lift({input + offset * loops.element_size, count, lines.stride},
                   reinterpret_cast<char*>(values));
        for (int64_t i = 0; i < count; ++i) visit(index[first + i], values[i]);
      }
    };
    const int64_t out_offset = bands[line].out_offset(lines, groups);
    if constexpr (Combiner::kOrdered) {
      const OpenTrees<Combiner> trees(scratch, groups);
      for_each_value([&](int64_t group, Acc value) { trees.push(group, value); });
      for (int64_t group = 0; group < groups; ++group) {
        const Acc total = trees.total(group);
        loops.store(reinterpret_cast<const char*>(&total), /*count=*/1, out,
                    out_offset + group * lines.inner, /*stride=*/1, &params.recipe,
                    trees.count(group));
      }
    } else {
      Acc* const totals = reinterpret_cast<Acc*>(scratch);
      loops.lift_padding(groups, scratch);
      for_each_value([&](int64_t group, Acc value) {
        totals[group] = Combiner::combine(totals[group], value);
      });
      loops.store(scratch, groups, out, out_offset, lines.inner, &params.recipe, /*length=*/0);
    }
  };
  return for_each_task<char>(bands.count, lines.length, scratch_bytes, reduce_line);
}

// The buffers are the input, a contiguous int64 index, and the result. A bad index is refused
// before anything is written.
const char* run_streams(const GroupParams& params, void* const* buffers, void* /*stream*/) {
  const auto* const index = static_cast<const int64_t*>(buffers[1]);
  const uint64_t last_group = params.groups - 1;
  uint64_t signs = 0;  // An index that is negative, or beyond the last group, sets the top bit.
  for (int64_t i = 0; i < params.lines.length; ++i) signs |= index[i] | (last_group - index[i]);
  if (signs >> 63) return "an index is out of bounds";
  if (!params.has_results()) return nullptr;
  // Choose the instance of `stream_lines` for the recipe's combining operation. There is none for
  // argmax and argmin (`kIndexed`).
  using Run = decltype(&stream_lines<Add<float>>);
  const Run run = visit_scalar(params.recipe.element, [&](auto element) -> Run {
    return visit_reducer<typename decltype(element)::type>(params.recipe, [](auto reducer) -> Run {
      using Combiner = typename decltype(reducer)::type::Operation;
      if constexpr (!Combiner::kIndexed) return stream_lines<Combiner>;
      return nullptr;
    });
  });
  return run ? run(params, static_cast<const char*>(buffers[0]), index, buffers[2]) : kOutOfDate;
}

const RegisterLauncher launcher("streams", unpacking<GroupParams, run_streams>);

}  // namespace
}  // namespace redux::cpu
