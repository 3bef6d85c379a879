// The CPU's scatter: reduces the values of each destination, and combines their total with what the
// target holds there.
//
// An entry is one element of the index, and its destination is the position in the target that it
// names. A line is the entries along the scattered dim. Slices are the positions in the dims that
// share one line, such as the columns in `index_add_(0, ...)`. params.h has examples.
//
// A destination's values are taken in the order of their entries, and reduced in the fixed order
// (docs/order.md): as a binary tree within each chunk of kChunk = 8192 values, and from left to
// right across the chunks.
//
// The whole index is checked first, so a call with a bad one writes nothing. Threads then share the
// lines. The four methods differ only in how they bring a destination's values together, and give
// the same bits. torch_reduce_ops/_operators/groups/scatter/cpu.py chooses one:
//
//   shared sort    With several slices, a line's entries are sorted once for all of them.
//   open trees     With many entries for each destination, each one keeps a partly built tree.
//   counting sort  With about as many entries as destinations, each destination gets a counter.
//   radix sort     With far more destinations, a line is sorted digit by digit.
#include <numeric>

#include "cpu/convert.h"
#include "cpu/groups/in_place.h"
#include "cpu/groups/open_trees.h"
#include "cpu/reduce/loops.h"
#include "cpu/scatter/sorter.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

// If at least kNarrowestRow slices are contiguous, an entry's values in them form a row, which is
// processed with vectors. A band is the part of a row, at most kBandWidth wide, taken at a time.
constexpr int64_t kNarrowestRow = 8, kBandWidth = 256;

// A line of at most this many entries, such as the experts that one token is routed to, is first
// searched for a repeated destination. If it has none, it needs no sort.
constexpr int64_t kShortLine = 16;

// The counting sort reduces a destination that has at most this many values without branching.
constexpr uint32_t kFewValues = 4;

// Runs one call. Element is the dtype of the target and the values, and Combiner adds or
// multiplies. The methods named `by_...` each process one line. All but `by_shared_sort` need a
// single slice.
template <class Element, class Combiner>
class Scatterer {
  using Acc = Register<Element>;
  using Trees = OpenTrees<Combiner, /*kBatch=*/64>;
  static constexpr bool kNeedsConverting = !std::is_same_v<Element, Acc>;

  // Where one line starts in each of the three tensors.
  struct Line {
    Element* target;
    IndexLine index;
    const Element* values;
  };

 public:
  // The buffers are the target, the index and the values.
  Scatterer(const Scatter& scatter, void* const* buffers)
      : scatter_(scatter), entries_(scatter.entries), scale_(scatter.scale), buffers_(buffers) {}

  const char* run(Method method) const {
    if (has_bad_index()) return "an index is out of bounds";
    const int64_t count = entries_.size, destinations = scatter_.destinations;
    switch (method) {
      case Method::kSharedSort:
        return for_each_line<&Scatterer::by_shared_sort>(
            Groups::scratch_size(count, Slots(destinations, count)) * sizeof(int64_t));
      case Method::kOpenTrees:
        return for_each_line<&Scatterer::by_open_trees>(Trees::scratch_bytes(destinations));
      case Method::kCountingSort:
        return for_each_line<&Scatterer::by_counting_sort>((count + kFewValues) * sizeof(Acc) +
                                                           destinations * sizeof(uint32_t));
      case Method::kRadixSort:
        return for_each_line<&Scatterer::by_radix_sort>(2 * count * sizeof(Entry<Acc>));
    }
    return kOutOfDate;
  }

 private:
  int64_t line_count() const { return scatter_.outer_lines.size * scatter_.inner_lines.size; }

  // Returns the offset of a line or a slice in one tensor. `number` counts through the `inner` axis
  // first, and then through `outer`. `stride` selects the tensor, as in `&Axis::target_stride`.
  static int64_t offset(int64_t number, const Axis& outer, const Axis& inner,
                        int64_t Axis::* stride) {
    if (number < inner.size) return number * inner.*stride;
    return number / inner.size * outer.*stride + number % inner.size * inner.*stride;
  }

  REDUX_INLINE Line line_at(int64_t number) const {
    const auto start = [&](int64_t Axis::* stride) {
      return offset(number, scatter_.outer_lines, scatter_.inner_lines, stride);
    };
    const IndexLine index{buffers_[1], scatter_.index_element, start(&Axis::index_stride),
                          entries_.index_stride, scatter_.wraps ? scatter_.destinations : 0};
    return {static_cast<Element*>(buffers_[0]) + start(&Axis::target_stride), index,
            static_cast<const Element*>(buffers_[2]) + start(&Axis::values_stride)};
  }

  bool has_bad_index() const {
    const uint64_t last = scatter_.destinations - 1;
    uint64_t signs = 0;  // A destination that is negative, or beyond the last, sets the top bit.
    for (int64_t line = 0; line < line_count(); ++line) {
      line_at(line).index.for_each(entries_.size, [&](int64_t, uint64_t destination) {
        signs |= destination | (last - destination);
      });
    }
    return signs >> 63;
  }

  // Runs one of the `by_...` methods on every line, in parallel. Like the methods, it returns null
  // or an error message.
  template <auto kMethod>
  const char* for_each_line(int64_t scratch_bytes) const {
    std::atomic<const char*> failure{nullptr};
    const auto work = [&](int64_t begin, int64_t end, char* scratch) {
      for (int64_t line = begin; line < end; ++line) {
        if (const char* error = (this->*kMethod)(line_at(line), scratch)) failure = error;
      }
    };
    const int64_t elements =
        entries_.size * scatter_.outer_slices.size * scatter_.inner_slices.size;
    const char* error = with_scratch<char>(line_count(), elements, scratch_bytes, work);
    return error ? error : failure.load();
  }

  // Calls `visit(entry, destination, scaled value)` for each entry of a line. It clamps the
  // destination, in case another thread of the program has changed the index since it was checked.
  template <class Visit>
  REDUX_INLINE void for_each_entry(const Line& line, Visit visit) const {
    const Element* const values = line.values;
    const int64_t stride = entries_.values_stride;
    const uint64_t last = scatter_.destinations - 1;
    line.index.for_each(entries_.size, [=, scale = scale_](int64_t entry, uint64_t destination) {
      visit(entry, std::min(destination, last), Acc(values[entry * stride]) * scale);
    });
  }

  // Returns a destination's new value, from its old one and the total of its `count` values.
  REDUX_INLINE Acc finish(Acc old, Acc total, int64_t count) const {
    if (scatter_.include_self) {
      // If `old` is -0.0 and the total is +0.0, `old + total` would be +0.0. This form keeps -0.0.
      total = std::is_same_v<Combiner, Add<Acc>> ? old - (0 - total) : old * total;
    }
    return scatter_.averages ? total / Acc(count + scatter_.include_self) : total;
  }

  // Reduces a destination's values in the fixed order, which overwrites them, and updates `target`.
  REDUX_INLINE void reduce_into(Element& target, Acc* terms, int64_t count) const {
    target = converted<Element>(finish(target, reduce_in_place<Combiner>(terms, count), count));
  }

  const char* by_open_trees(const Line& line, char* scratch) const {
    const Trees trees(scratch, scatter_.destinations);
    for_each_entry(
        line, [trees](int64_t, int64_t destination, Acc value) { trees.push(destination, value); });
    for (int64_t destination = 0; destination < scatter_.destinations; ++destination) {
      Element& target = line.target[destination * entries_.target_stride];
      const int64_t count = trees.count(destination);
      if (count > 0) target = converted<Element>(finish(target, trees.total(destination), count));
    }
    return nullptr;
  }

  // Returns `condition ? a : b`, in a way that the compiler does not turn into a branch.
  static REDUX_INLINE Acc select(bool condition, Acc a, Acc b) {
    const Bits<Acc> mask = -Bits<Acc>(condition);
    return same_bits<Acc>((same_bits<Bits<Acc>>(a) & mask) | (same_bits<Bits<Acc>>(b) & ~mask));
  }

  // Counts each destination's values, and then moves them next to each other in `terms`. `ends`
  // first holds the counts, then each destination's start, and finally its end. For the index {2,
  // 0, 2}, it is {1, 0, 2}, then {0, 1, 1}, and then {1, 1, 3}. The tables are small, and most
  // steps have no branch that a random index would mispredict. A line must have fewer than 2^32
  // entries.
  const char* by_counting_sort(const Line& line, char* scratch) const {
    const int64_t destinations = scatter_.destinations;
    Acc* const terms = reinterpret_cast<Acc*>(scratch);
    uint32_t* const ends = reinterpret_cast<uint32_t*>(terms + entries_.size + kFewValues);
    std::fill_n(terms + entries_.size, kFewValues, Acc(0));
    std::fill_n(ends, destinations, 0);
    for_each_entry(line, [=](int64_t, int64_t destination, Acc) { ++ends[destination]; });
    std::exclusive_scan(ends, ends + destinations, ends, 0u);
    for_each_entry(
        line, [=](int64_t, int64_t destination, Acc value) { terms[ends[destination]++] = value; });
    uint32_t start = 0;
    for (int64_t destination = 0; destination < destinations; start = ends[destination++]) {
      Element& target = line.target[destination * entries_.target_stride];
      const uint32_t count = ends[destination] - start;
      if (count > kFewValues) {
        reduce_into(target, terms + start, count);
        continue;
      }
      Acc few[kFewValues];
      for (uint32_t i = 0; i < kFewValues; ++i) {
        few[i] = select(i < count, terms[start + i], Combiner::identity());
      }
      const Acc total = Combiner::combine(Combiner::identity(), combine_tree<Combiner>(few));
      // A destination with no entry must not be written. Its result goes to `unused`, which avoids
      // a branch.
      Element unused, *const stores[] = {&unused, &target};
      *stores[count > 0] = converted<Element>(finish(target, total, count));
    }
    return nullptr;
  }

  static REDUX_INLINE bool has_repeats(const Entry<Acc>* entries, int64_t count) {
    bool repeats = false;
    for (int64_t i = 1; i < count; ++i) {
      for (int64_t j = 0; j < i; ++j) repeats |= entries[j].destination == entries[i].destination;
    }
    return repeats;
  }

  // Sorts the (destination, value) pairs, and reduces each run of equal destinations.
  const char* by_radix_sort(const Line& line, char* scratch) const {
    constexpr int64_t kPrefetchEntries = 16;
    const int64_t count = entries_.size, stride = entries_.target_stride;
    Entry<Acc>*const first = reinterpret_cast<Entry<Acc>*>(scratch), *const second = first + count;
    for_each_entry(line, [=](int64_t entry, uint64_t destination, Acc value) {
      first[entry] = {destination, value};
    });
    if (count <= kShortLine && !has_repeats(first, count)) {
      for (Entry<Acc>* entry = first; entry < second; ++entry) {
        reduce_into(line.target[entry->destination * stride], &entry->value, /*count=*/1);
      }
      return nullptr;
    }
    const Entry<Acc>* const sorted = radix_sort(first, second, count, scatter_.destinations - 1);
    Acc* const terms = reinterpret_cast<Acc*>(sorted == first ? second : first);
    for (int64_t start = 0, end = 0; start < count; start = end) {
      for (; end < count && sorted[end].destination == sorted[start].destination; ++end) {
        terms[end - start] = sorted[end].value;
      }
      const Entry<Acc>& later = sorted[std::min(end + kPrefetchEntries, count - 1)];
      __builtin_prefetch(line.target + later.destination * stride);
      reduce_into(line.target[sorted[start].destination * stride], terms, end - start);
    }
    return nullptr;
  }

  // Sorts the entries' positions, and not their values, so that one sort serves every slice. A
  // group is the entries of one destination. The groups and the slices are then divided among the
  // threads.
  const char* by_shared_sort(const Line& line, char* scratch) const {
    const Groups groups(line.index, entries_.size, Slots(scatter_.destinations, entries_.size),
                        reinterpret_cast<int64_t*>(scratch));

    // A part is a row of contiguous slices if there are such rows, and otherwise a single slice. A
    // task is one group in one part, and its number is `part * groups.count + group`.
    const Axis &outer = scatter_.outer_slices, &inner = scatter_.inner_slices;
    const bool has_rows =
        inner.size >= kNarrowestRow && inner.values_stride == 1 && inner.target_stride == 1;
    const int64_t part_width = has_rows ? inner.size : 1,
                  parts = outer.size * inner.size / part_width;
    const auto work = [&](int64_t begin, int64_t end, Acc* terms) {
      for (int64_t part = begin / groups.count; part * groups.count < end; ++part) {
        const int64_t slice = part * part_width, first_task = part * groups.count;
        Element* const targets = line.target + offset(slice, outer, inner, &Axis::target_stride);
        const Element* const values =
            line.values + offset(slice, outer, inner, &Axis::values_stride);
        for (int64_t group = std::max<int64_t>(begin - first_task, 0);
             group < std::min(groups.count, end - first_task); ++group) {
          Element* const target = targets + groups.destinations[group] * entries_.target_stride;
          const int64_t start = groups.starts[group], count = groups.starts[group + 1] - start;
          const int64_t* const members = groups.order + start;
          if (has_rows) {
            prefetch_rows(values, members + count, std::min(count, entries_.size - start - count));
            reduce_rows_into(target, values, members, count, terms);
          } else {
            for (int64_t i = 0; i < count; ++i)
              terms[i] = Acc(values[members[i] * entries_.values_stride]) * scale_;
            reduce_into(*target, terms, count);
          }
        }
      }
    };
    // `reduce_rows_into` needs two bands, and one more for each level of a chunk's tree.
    constexpr int64_t kScratchBands = 17;
    return with_scratch<Acc>(parts * groups.count, entries_.size / groups.count * part_width,
                             has_rows ? kScratchBands * kBandWidth : groups.longest, work);
  }

  // Prefetches the first rows of the entries in `members`. The rows can lie anywhere in the values,
  // so the hardware prefetcher cannot predict them.
  void prefetch_rows(const Element* values, const int64_t* members, int64_t count) const {
    constexpr int64_t kMostRows = 16, kMostBytes = 512;
    const int64_t bytes =
        std::min<int64_t>(scatter_.inner_slices.size * sizeof(Element), kMostBytes);
    for (int64_t i = 0; i < std::min(count, kMostRows); ++i) {
      prefetch(values + members[i] * entries_.values_stride, bytes);
    }
  }

  // Does what `reduce_into` does, for whole rows: it reduces the rows of the `count` entries in
  // `members` into the row at `target`, one band at a time. `count` must be at least 1.
  void reduce_rows_into(Element* target, const Element* values, const int64_t* members,
                        int64_t count, Acc* scratch) const {
    Acc* const earlier_chunks = scratch;
    Acc *const widened = scratch + kBandWidth, *const tree_scratch = scratch + 2 * kBandWidth;
    const int64_t last_chunk = (count - 1) / kChunk * kChunk,
                  row_length = scatter_.inner_slices.size;
    for (int64_t first = 0; first < row_length; first += kBandWidth) {
      const int64_t width = std::min(kBandWidth, row_length - first);
      const auto chunk_total = [&](int64_t start) {
        return tree_of_rows(values + first, members + start, std::min(kChunk, count - start), width,
                            tree_scratch);
      };
      std::fill_n(earlier_chunks, width, Combiner::identity());
      for (int64_t start = 0; start < last_chunk; start += kChunk) {
        combine_rows(earlier_chunks, chunk_total(start), width, earlier_chunks);
      }
      const Acc* const last = chunk_total(last_chunk);
      Acc* const result = kNeedsConverting ? widened : reinterpret_cast<Acc*>(target + first);
      if constexpr (kNeedsConverting) load_floats(target + first, scatter_.element, width, widened);
      for (int64_t i = 0; i < width; ++i) {
        result[i] = finish(result[i], Combiner::combine(earlier_chunks[i], last[i]), count);
      }
      if constexpr (kNeedsConverting)
        store_floats(widened, scatter_.element, width, target + first);
    }
  }

  // Combines two rows elementwise. `to` may be `a`.
  static REDUX_INLINE void combine_rows(const Acc* a, const Acc* b, int64_t width, Acc* to) {
#pragma GCC ivdep
    for (int64_t i = 0; i < width; ++i) to[i] = Combiner::combine(a[i], b[i]);
  }

  // Reduces `width` columns of the rows of 1 to kChunk entries as a binary tree, and returns a
  // pointer to the totals. For a single entry, that may point into `values`. Otherwise it is
  // `scratch`, whose later bands are overwritten too.
  const Acc* tree_of_rows(const Element* values, const int64_t* members, int64_t count,
                          int64_t width, Acc* scratch) const {
    if (count > 1) {
      const int64_t half = left_subtree(count);
      const Acc* const left = tree_of_rows(values, members, half, width, scratch);
      const Acc* const right =
          tree_of_rows(values, members + half, count - half, width, scratch + kBandWidth);
      combine_rows(left, right, width, scratch);
      return scratch;
    }
    const Element* const row = values + members[0] * entries_.values_stride;
    if (!kNeedsConverting && scale_ == 1) return reinterpret_cast<const Acc*>(row);
    load_floats(row, scatter_.element, width, scratch);
    for (int64_t i = 0; i < width && scale_ != 1; ++i) scratch[i] *= scale_;
    return scratch;
  }

  const Scatter& scatter_;
  const Axis entries_;
  const Acc scale_;
  void* const* buffers_;
};

const char* run_scatter(const ScatterParams& params, void* const* buffers, void* /*stream*/) {
  return visit_scalar(params.scatter.element, [&](auto element) -> const char* {
    using Element = typename decltype(element)::type;
    if constexpr (kIsFloat<Element>) {
      using Acc = Register<Element>;
      return params.scatter.combine == Combine::kAdd
                 ? Scatterer<Element, Add<Acc>>(params.scatter, buffers).run(params.method)
                 : Scatterer<Element, Multiply<Acc>>(params.scatter, buffers).run(params.method);
    }
    return kOutOfDate;
  });
}

const RegisterLauncher launcher("scatter", unpacking<ScatterParams, run_scatter>);

}  // namespace
}  // namespace redux::cpu
