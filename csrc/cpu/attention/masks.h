// Which keys each query sees, and what a mask adds to their scores.
#pragma once

#include <limits>

#include "cpu/attention/params.h"
#include "cpu/convert.h"
#include "cpu/room.h"

namespace redux::cpu {

template <class T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

// A query sees no key outside [first, end). If it is `plain`, it sees all those, with nothing
// added.
struct Span {
  int64_t first, end;
  bool plain;

  bool meets(int64_t begin, int64_t stop) const { return first < stop && begin < end; }
  bool covers(int64_t begin, int64_t stop) const { return plain && first <= begin && stop <= end; }
};

class Masks {
 public:
  Masks(const Attention& a, const void* mask)
      : a_(a),
        mask_(mask),
        heads_(a.mask.head ? a.heads : 1),
        count_(mask ? (a.mask.batch ? a.batch : 1) * heads_ : 0),
        spans_(allocate<Span>(count_ * a.queries)),
        starts_(allocate<int64_t>(count_)) {}

  // Reads the mask once. Returns null, or an error.
  const char* scan() {
    if (!spans_ || !starts_) return kOutOfHostMemory;
    if (!mask_) return nullptr;
    const char* error = parallel_for(count_ * a_.queries, a_.keys, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) {
        const int64_t matrix = at / a_.queries, query = at % a_.queries;
        with_row(matrix / heads_, matrix % heads_, query,
                 [&](auto added) { spans_[at] = span_of(added, reach_of(query)); });
      }
    });
    for (int64_t matrix = 0; matrix < count_ && !error; ++matrix) {
      const Span* rows = &spans_[matrix * a_.queries];
      starts_[matrix] = std::min_element(rows, rows + a_.queries, [](Span a, Span b) {
                          return a.first < b.first;
                        })->first;
    }
    return error;
  }

  // The first key that any query of the head sees.
  int64_t start(int64_t batch, int64_t head) const {
    return mask_ ? starts_[index(batch, head)] : 0;
  }

  Span span(int64_t batch, int64_t head, int64_t query) const {
    return mask_ ? spans_[index(batch, head) * a_.queries + query] : Span{0, reach_of(query), true};
  }

  // Writes what is added to a query's scores for some keys, or kHidden. Returns whether it sees
  // any.
  template <class T>
  bool write_added(int64_t batch, int64_t head, int64_t query, int64_t key, int64_t keys, T* to,
                   int64_t step) const {
    const Span seen = span(batch, head, query);
    const int64_t begin = std::clamp<int64_t>(seen.first - key, 0, keys);
    const int64_t end = std::clamp<int64_t>(seen.end - key, 0, keys);
    for (int64_t i = 0; i < keys; ++i) to[i * step] = i >= begin && i < end ? T(0) : kHidden<T>;
    if (seen.plain) return begin < end;
    bool sees_any = false;
    with_row(batch, head, query, [&](auto added) {
      for (int64_t i = begin; i < end; ++i)
        sees_any |= (to[i * step] = added(key + i)) != kHidden<T>;
    });
    return sees_any;
  }

 private:
  int64_t index(int64_t batch, int64_t head) const {
    return (a_.mask.batch ? batch : 0) * heads_ + (a_.mask.head ? head : 0);
  }
  int64_t reach_of(int64_t query) const { return std::min(query + a_.reach, a_.keys); }

  template <class Added>
  Span span_of(Added added, int64_t end) const {
    int64_t first = 0, plain = 0;
    while (first < end && added(first) == kHidden<float>) ++first;
    if (first == end) return {a_.keys, 0, true};
    while (added(end - 1) == kHidden<float>) --end;
    for (int64_t key = first; key < end; ++key) plain += added(key) == 0;
    return {first, end, plain == end - first};
  }

  template <class Entry, class Visit>
  void with_entries(int64_t offset, Visit visit) const {
    const Entry* const row = static_cast<const Entry*>(mask_) + offset;
    visit([row, step = a_.mask_column](int64_t key) {
      if constexpr (kIsFloat<Entry>) {
        using Wide = Register<Entry>;
        const Wide entry = row[key * step];
        return entry <= Wide(std::numeric_limits<Entry>::lowest()) ? kHidden<Wide> : entry;
      } else {
        return row[key * step] ? 0.0f : kHidden<float>;
      }
    });
  }

  // Calls `visit` with a function from a key to what is added to its score.
  template <class Visit>
  void with_row(int64_t batch, int64_t head, int64_t query, Visit visit) const {
    const int64_t offset = batch * a_.mask.batch + head * a_.mask.head + query * a_.mask.row;
    if (a_.masking == Mask::kBoolean) return with_entries<uint8_t>(offset, visit);
    if (a_.mask_element == Scalar::kF16) return with_entries<Half>(offset, visit);
    if (a_.mask_element == Scalar::kBF16) return with_entries<BFloat16>(offset, visit);
    if (a_.mask_element == Scalar::kF32) return with_entries<float>(offset, visit);
    with_entries<double>(offset, visit);
  }

  const Attention& a_;
  const void* mask_;
  int64_t heads_, count_;
  decltype(allocate<Span>(0)) spans_;
  decltype(allocate<int64_t>(0)) starts_;
};

}  // namespace redux::cpu
