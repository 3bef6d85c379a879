// Reduces the values of each place in the fixed order, and combines that with what the place holds.
// A counting sort brings a place's entries together, so no place is touched that no entry names.
#include <numeric>

#include "common/combiners.h"
#include "cpu/convert.h"
#include "cpu/groups/open_trees.h"
#include "cpu/reduce/loops.h"
#include "cpu/room.h"
#include "cpu/scatter/params.h"
#include "cpu/scatter/sorter.h"

namespace redux::cpu {
namespace {

constexpr int64_t kNarrowestRow = 8;  // So many contiguous slices are worth taking as vectors,
constexpr int64_t kBand = 256;        // this many at a time.

// With so many entries for each place, a sort is not worth its time.
constexpr int64_t kEntriesOfABin = 64;

// With up to so many places for each entry, it is quicker to visit them all than to look them up.
constexpr int64_t kPlacesOfAnEntry = 2;

// A line this short, such as a token's experts, is first searched for a repeated place.
constexpr int64_t kShortLine = 16;
constexpr int64_t kLongLine = 2048;  // From here on, a radix sort is quicker than a hash table.

template <class Element, class Combiner>
class Scatterer {
  using T = Register<Element>;
  using Bins = OpenTrees<Combiner, kEntriesOfABin>;

 public:
  Scatterer(const Scatter& s, void* const* buffers) : s_(s), scale_(s.scale), buffers_(buffers) {}

  const char* run() const {
    const int64_t lines = s_.outer_lines.size * s_.inner_lines.size, entries = s_.entries.size;
    const int64_t slices = s_.outer_slices.size * s_.inner_slices.size;
    uint64_t signs = 0;  // Its top bit is set by a place that is negative, or beyond the last.
    const uint64_t last = s_.places - 1;
    for (int64_t line = 0; line < lines; ++line) {
      index_of(line).for_each(entries,
                              [&](int64_t, uint64_t place) { signs |= place | (last - place); });
    }
    if (signs >> 63) return "an index is out of bounds";
    if (slices == 1 && entries >= kEntriesOfABin * s_.places) {
      const int64_t bytes = totals_bytes() + s_.places * Bins::kBytesEach;
      return for_each_task<char>(lines, entries, bytes,
                                 [&](int64_t line, char* room) { scatter_to_bins(line, room); });
    }
    std::atomic<const char*> failure{nullptr};
    const auto work = [&](int64_t begin, int64_t end, int64_t* room) {
      Sorter sorter(s_);
      for (int64_t line = begin; line < end; ++line) {
        if (slices == 1) {
          scatter_values(line, sorter, room);
        } else if (const char* error = scatter_slices(line, sorter, room)) {
          failure = error;
        }
      }
    };
    const char* error =
        with_room<int64_t>(lines, entries * slices, Sorter(s_).room() + 4 * entries + 4, work);
    return error ? error : failure.load();
  }

 private:
  // A line's places, and the entries of each: those of place i are from `starts[i]` on in `order`.
  struct Groups {
    int64_t *order, *places, *starts, count;
  };

  static int64_t offset(int64_t at, const Axis& outer, const Axis& inner, int64_t Axis::* stride) {
    if (at < inner.size) return at * inner.*stride;
    return at / inner.size * outer.*stride + at % inner.size * inner.*stride;
  }

  IndexLine index_of(int64_t line) const {
    const int64_t first = offset(line, s_.outer_lines, s_.inner_lines, &Axis::index_stride);
    return {buffers_[1], s_.index_element, first, s_.entries.index_stride,
            s_.wraps ? s_.places : 0};
  }

  Element* target_of(int64_t line) const {
    return static_cast<Element*>(buffers_[0]) +
           offset(line, s_.outer_lines, s_.inner_lines, &Axis::target_stride);
  }

  const Element* values_of(int64_t line) const {
    return static_cast<Element*>(buffers_[2]) +
           offset(line, s_.outer_lines, s_.inner_lines, &Axis::values_stride);
  }

  // Unlike adding the total, subtracting its negative keeps a -0.0 where the total is zero.
  REDUX_INLINE T finished(T held, T total, int64_t count) const {
    if (s_.include_self)
      total = std::is_same_v<Combiner, Add<T>> ? held - (0 - total) : held * total;
    return s_.averages ? total / T(count + s_.include_self) : total;
  }

  // It overwrites the terms.
  REDUX_INLINE void reduce_into(Element& held, T* terms, int64_t count) const {
    T total = Combiner::identity();
    for (T* chunk = terms; chunk < terms + count; chunk += kChunk) {
      for (int64_t left = std::min(kChunk, terms + count - chunk); left > 1;
           left = (left + 1) / 2) {
        for (int64_t i = 0; i < left / 2; ++i)
          chunk[i] = Combiner::combine(chunk[2 * i], chunk[2 * i + 1]);
        if (left % 2) chunk[left / 2] = chunk[left - 1];
      }
      total = Combiner::combine(total, chunk[0]);
    }
    held = converted<Element>(finished(held, total, count));
  }

  int64_t totals_bytes() const { return round_up(s_.places * sizeof(T), 64); }

  // With one slice and few places, each place keeps its tree open.
  void scatter_to_bins(int64_t line, char* room) const {
    T* const totals = reinterpret_cast<T*>(room);
    std::fill_n(totals, s_.places, Combiner::identity());
    const Bins trees(room + totals_bytes(), s_.places);
    const Element* const values = values_of(line);
    const int64_t stride = s_.entries.values_stride;
    const uint64_t last = s_.places - 1;
    const T scale = scale_;
    index_of(line).for_each(s_.entries.size, [=](int64_t entry, uint64_t place) {
      place = std::min(place, last);  // Another thread may have changed it since the check.
      trees.push(place, T(values[entry * stride]) * scale, totals[place]);
    });
    for (int64_t place = 0; place < s_.places; ++place) {
      Element& held = target_of(line)[place * s_.entries.target_stride];
      if (const int64_t count = trees.counts[place])
        held = converted<Element>(finished(held, trees.total(place, totals[place]), count));
    }
  }

  // The tables are small, and most steps have no branch that a random index would mispredict.
  void scatter_densely(const IndexLine& index, const Element* values, Element* target,
                       int64_t* room) const {
    constexpr uint32_t kFew = 4;
    const int64_t entries = s_.entries.size, stride = s_.entries.values_stride;
    const uint64_t last = s_.places - 1;
    T* const terms = reinterpret_cast<T*>(room);
    uint32_t* const ends = reinterpret_cast<uint32_t*>(room + entries + kFew);
    std::fill_n(terms + entries, kFew, T(0));
    std::fill_n(ends, s_.places, 0);
    index.for_each(entries, [=](int64_t, uint64_t place) { ++ends[std::min(place, last)]; });
    std::exclusive_scan(ends, ends + s_.places, ends, 0u);
    index.for_each(entries, [=, scale = scale_](int64_t entry, uint64_t place) {
      terms[ends[std::min(place, last)]++] = T(values[entry * stride]) * scale;
    });
    uint32_t start = 0;
    for (int64_t place = 0; place < s_.places; start = ends[place++]) {
      Element& held = target[place * s_.entries.target_stride];
      const uint32_t count = ends[place] - start;
      if (count > kFew) {
        reduce_into(held, terms + start, count);
        continue;
      }
      T few[kFew];
      for (uint32_t i = 0; i < kFew; ++i)
        few[i] = either(i < count, terms[start + i], Combiner::identity());
      const T total = Combiner::combine(Combiner::identity(), combine_tree<Combiner>(few));
      Element unused, *const targets[] = {&unused, &held};
      *targets[count > 0] = converted<Element>(finished(held, total, count));
    }
  }

  void scatter_long_line(const IndexLine& index, const Element* values, Element* target,
                         int64_t* room) const {
    const int64_t count = s_.entries.size, stride = s_.entries.target_stride;
    const uint64_t last = s_.places - 1;
    Entry<T>*const first = reinterpret_cast<Entry<T>*>(room), *const second = first + count;
    index.for_each(count, [&](int64_t entry, uint64_t place) {
      first[entry] = {std::min(place, last), T(values[entry * s_.entries.values_stride]) * scale_};
    });
    const Entry<T>* const sorted = radix_sort(first, second, count, last);
    T* const terms = reinterpret_cast<T*>(sorted == first ? second : first);
    for (int64_t start = 0, end = 0; start < count; start = end) {
      for (; end < count && sorted[end].place == sorted[start].place; ++end)
        terms[end - start] = sorted[end].value;
      __builtin_prefetch(target + sorted[std::min(end + 16, count - 1)].place * stride);
      reduce_into(target[sorted[start].place * stride], terms, end - start);
    }
  }

  static REDUX_INLINE T either(bool condition, T a, T b) {
    const Bits<T> mask = -Bits<T>(condition);
    return same_bits<T>((same_bits<Bits<T>>(a) & mask) | (same_bits<Bits<T>>(b) & ~mask));
  }

  // Also copies the line to `places`.
  REDUX_INLINE bool are_distinct(const IndexLine& index, int64_t* places) const {
    bool repeats = false;
    index.for_each(s_.entries.size, [&](int64_t entry, int64_t place) {
      places[entry] = place;
      for (int64_t earlier = 0; earlier < entry; ++earlier) repeats |= places[earlier] == place;
    });
    return !repeats;
  }

  // With one slice, the values themselves are sorted.
  void scatter_values(int64_t line, Sorter& sorter, int64_t* room) const {
    Element* const target = target_of(line);
    const Element* const values = values_of(line);
    const IndexLine index = index_of(line);
    if (s_.places <= kPlacesOfAnEntry * s_.entries.size && s_.entries.size <= UINT32_MAX)
      return scatter_densely(index, values, target, room);
    if (s_.entries.size >= kLongLine) return scatter_long_line(index, values, target, room);
    if (int64_t places[kShortLine]; s_.entries.size <= kShortLine && are_distinct(index, places)) {
      for (int64_t entry = 0; entry < s_.entries.size; ++entry) {
        T term = T(values[entry * s_.entries.values_stride]) * scale_;
        reduce_into(target[places[entry] * s_.entries.target_stride], &term, 1);
      }
      return;
    }
    sorter.sort(
        index, room, reinterpret_cast<T*>(room + sorter.room()),
        [&](int64_t entry) { return T(values[entry * s_.entries.values_stride]) * scale_; },
        [&](int64_t place, T* terms, int64_t count) {
          reduce_into(target[place * s_.entries.target_stride], terms, count);
        });
  }

  // With several, the entries are sorted once for all. Threads share the slices and the groups.
  const char* scatter_slices(int64_t line, Sorter& sorter, int64_t* room) const {
    const int64_t entries = s_.entries.size;
    int64_t* const order = room + sorter.room();
    Groups groups{order, order + entries, order + 2 * entries, 0};
    int64_t longest = 0;
    groups.starts[0] = 0;
    sorter.sort(
        index_of(line), room, order, [](int64_t entry) { return entry; },
        [&](int64_t place, int64_t* first, int64_t count) {
          groups.places[groups.count++] = place,
          groups.starts[groups.count] = first + count - order;
          longest = std::max(longest, count);
        });

    const Axis& inner = s_.inner_slices;
    const bool are_rows =
        inner.size >= kNarrowestRow && inner.values_stride == 1 && inner.target_stride == 1;
    const int64_t parts = are_rows ? s_.outer_slices.size : s_.outer_slices.size * inner.size;
    const auto work = [&](int64_t begin, int64_t end, T* terms) {
      for (int64_t part = begin / groups.count; part * groups.count < end; ++part) {
        const int64_t slice = are_rows ? part * inner.size : part;
        Element* const target =
            target_of(line) + offset(slice, s_.outer_slices, inner, &Axis::target_stride);
        const Element* const values =
            values_of(line) + offset(slice, s_.outer_slices, inner, &Axis::values_stride);
        const int64_t last = std::min(groups.count, end - part * groups.count);
        for (int64_t group = std::max<int64_t>(begin - part * groups.count, 0); group < last;
             ++group) {
          Element* const held = target + groups.places[group] * s_.entries.target_stride;
          const int64_t *members = order + groups.starts[group],
                        count = groups.starts[group + 1] - groups.starts[group];
          if (are_rows) {
            prefetch_rows(values, members + count,
                          std::min(count, order + entries - members - count));
            reduce_rows_into(held, values, members, count, terms);
          } else {
            for (int64_t i = 0; i < count; ++i)
              terms[i] = T(values[members[i] * s_.entries.values_stride]) * scale_;
            reduce_into(*held, terms, count);
          }
        }
      }
    };
    constexpr int64_t kLevels = 17;  // Of a chunk's tree, and the bands around it.
    const int64_t elements_each = entries / groups.count * (are_rows ? inner.size : 1);
    return with_room<T>(parts * groups.count, elements_each, are_rows ? kLevels * kBand : longest,
                        work);
  }

  // Rows lie anywhere in the values, so the processor cannot guess the next ones.
  void prefetch_rows(const Element* values, const int64_t* members, int64_t count) const {
    constexpr int64_t kMostRows = 16, kMostBytes = 512, kLineBytes = 64;
    const int64_t bytes = std::min<int64_t>(s_.inner_slices.size * sizeof(Element), kMostBytes);
    for (int64_t i = 0; i < std::min(count, kMostRows); ++i) {
      const Element* const row = values + members[i] * s_.entries.values_stride;
      for (int64_t at = 0; at < bytes; at += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const char*>(row) + at);
    }
  }

  void reduce_rows_into(Element* held, const Element* values, const int64_t* members, int64_t count,
                        T* room) const {
    T *const earlier_chunks = room, *const spare = room + kBand,
             *const tree_room = room + 2 * kBand;
    const int64_t last_chunk = (count - 1) / kChunk * kChunk;
    for (int64_t first = 0; first < s_.inner_slices.size; first += kBand) {
      const int64_t width = std::min(kBand, s_.inner_slices.size - first);
      const auto tree_from = [&](int64_t entry) {
        return tree_of_rows(values + first, members + entry, std::min(kChunk, count - entry), width,
                            tree_room);
      };
      std::fill_n(earlier_chunks, width, Combiner::identity());
      for (int64_t chunk = 0; chunk < last_chunk; chunk += kChunk)
        combine_rows(earlier_chunks, tree_from(chunk), width, earlier_chunks);
      const T* const last = tree_from(last_chunk);
      T* const result = kIsWide ? reinterpret_cast<T*>(held + first) : spare;
      if constexpr (!kIsWide) load_floats(held + first, s_.element, width, spare);
      for (int64_t i = 0; i < width; ++i)
        result[i] = finished(result[i], Combiner::combine(earlier_chunks[i], last[i]), count);
      if constexpr (!kIsWide) store_floats(spare, s_.element, width, held + first);
    }
  }

  // `to` may be `a`.
  static REDUX_INLINE void combine_rows(const T* a, const T* b, int64_t width, T* to) {
#pragma GCC ivdep
    for (int64_t i = 0; i < width; ++i) to[i] = Combiner::combine(a[i], b[i]);
  }

  // The total is one of the values' own rows, or else the first band of `room`. It overwrites the
  // later ones.
  const T* tree_of_rows(const Element* values, const int64_t* members, int64_t count, int64_t width,
                        T* room) const {
    if (count > 1) {
      const int64_t left = left_subtree(count);
      const T* const first = tree_of_rows(values, members, left, width, room);
      combine_rows(first, tree_of_rows(values, members + left, count - left, width, room + kBand),
                   width, room);
      return room;
    }
    const Element* const row = values + members[0] * s_.entries.values_stride;
    if (kIsWide && scale_ == 1) return reinterpret_cast<const T*>(row);
    load_floats(row, s_.element, width, room);
    for (int64_t i = 0; i < width && scale_ != 1; ++i) room[i] *= scale_;
    return room;
  }

  static constexpr bool kIsWide = std::is_same_v<Element, T>;  // Then it needs no converted copy.

  const Scatter& s_;
  const T scale_;
  void* const* buffers_;
};

const char* run_scatter(const ScatterParams& params, void* const* buffers, void*) {
  const Scatter& s = params.scatter;
  return visit_scalar(s.element, [&](auto element) -> const char* {
    using Element = typename decltype(element)::type;
    if constexpr (kIsFloat<Element>) {
      if (s.combine == Combine::kAdd)
        return Scatterer<Element, Add<Register<Element>>>(s, buffers).run();
      return Scatterer<Element, Multiply<Register<Element>>>(s, buffers).run();
    }
    return kOutOfDate;
  });
}

const RegisterLauncher launcher("scatter", unpacking<ScatterParams, run_scatter>);

}  // namespace
}  // namespace redux::cpu
