// Reduces single values by an index, with no sort: it reads them in order, and keeps each group's
// tree open.
#include "common/catalog.h"
#include "cpu/groups/open_trees.h"
#include "cpu/groups/params.h"
#include "cpu/reduce/loops.h"
#include "cpu/room.h"

namespace redux::cpu {
namespace {

constexpr int64_t kBatch = 1024;

template <class Combiner>
const char* run_lines(const GroupParams& p, const Loops& loops, void* const* buffers) {
  using Acc = typename Combiner::Acc;
  const Lines& l = p.lines;
  const auto* const index = static_cast<const int64_t*>(buffers[1]);
  const Bands lines(l, 1);
  const int64_t trees_at = round_up(p.groups * sizeof(Acc), 64);
  const int64_t room = trees_at + Combiner::kOrdered * p.groups * OpenTrees<Combiner>::kBytesEach;
  return for_each_task<char>(lines.count, l.length, room, [&](int64_t line, char* room) {
    const char* const input =
        static_cast<char*>(buffers[0]) + lines[line].input_offset(l) * loops.element_size;
    const auto for_each_value = [&](auto take) {
      Acc values[kBatch];
      for (int64_t first = 0; first < l.length; first += kBatch) {
        const int64_t count = std::min(kBatch, l.length - first);
        loops.lift({input + first * l.stride * loops.element_size, count, l.stride},
                   reinterpret_cast<char*>(values));
        for (int64_t i = 0; i < count; ++i) take(index[first + i], values[i]);
      }
    };
    Acc* const totals = reinterpret_cast<Acc*>(room);
    const int64_t out = lines[line].out_offset(l, p.groups);
    loops.lift({reinterpret_cast<const char*>(&loops.padding), p.groups, 0}, room);
    if constexpr (Combiner::kOrdered) {
      const OpenTrees<Combiner> trees(room + trees_at, p.groups);
      for_each_value([&](int64_t group, Acc value) { trees.push(group, value, totals[group]); });
      for (int64_t group = 0; group < p.groups; ++group) {
        const Acc total = trees.total(group, totals[group]);
        loops.store(reinterpret_cast<const char*>(&total), 1, buffers[2], out + group * l.inner, 1,
                    &p.recipe, trees.counts[group]);
      }
    } else {
      for_each_value([&](int64_t group, Acc value) {
        totals[group] = Combiner::combine(totals[group], value);
      });
      loops.store(room, p.groups, buffers[2], out, l.inner, &p.recipe, 0);
    }
  });
}

const char* run_streams(const GroupParams& p, void* const* buffers, void*) {
  using Run = const char* (*)(const GroupParams&, const Loops&, void* const*);
  const Run run = visit_scalar(p.recipe.element, [&](auto element) -> Run {
    return visit_reducer<typename decltype(element)::type>(p.recipe, [](auto reducer) -> Run {
      using Combiner = typename decltype(reducer)::type::Operation;
      if constexpr (!Combiner::kIndexed) return run_lines<Combiner>;
      return nullptr;
    });
  });
  return run ? run(p, find_loops(p.recipe), buffers) : kOutOfDate;
}

const RegisterLauncher launcher("streams", unpacking<GroupParams, run_streams>);

}  // namespace
}  // namespace redux::cpu
