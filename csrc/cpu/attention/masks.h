// Which keys each query sees, and what a mask adds to their scores.
#pragma once

#include <limits>

#include "cpu/attention/params.h"
#include "cpu/convert.h"
#include "cpu/scratch.h"

namespace redux::cpu {

// The score of a key that is not seen. A mask "adds" this to hide one.
template <class T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

// A query sees no key outside [first, end). If it is plain, it sees all of those with nothing added
// to their scores, so the mask need not be read again.
struct Span {
  int64_t first, end;
  bool is_plain;

  bool overlaps(int64_t key, int64_t keys) const { return first < key + keys && key < end; }
  bool plainly_covers(int64_t key, int64_t keys) const {
    return is_plain && first <= key && key + keys <= end;
  }
};

// The mask and the causal limit of one call. A mask that is broadcast over the batch or the heads
// is read only once. `find_spans` must be called first.
class Masks {
 public:
  Masks(const Attention& call, const void* mask)
      : call_(call),
        mask_(mask),
        mask_heads_(call.mask.head ? call.heads : 1),
        mask_count_(mask ? (call.mask.batch ? call.batch : 1) * mask_heads_ : 0),
        spans_(allocate<Span>(mask_count_ * call.queries)),
        first_keys_(allocate<int64_t>(mask_count_)) {}

  // Reads the mask, and keeps the span of each of its rows. Returns null, or an error.
  const char* find_spans() {
    if (!spans_ || !first_keys_) return kOutOfHostMemory;
    if (!mask_) return nullptr;
    const int64_t queries = call_.queries;
    const char* error =
        parallel_for(mask_count_ * queries, call_.keys, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t matrix = row / queries, query = row % queries;
            with_row(matrix / mask_heads_, matrix % mask_heads_, query,
                     [&](auto added) { spans_[row] = span_of(added, causal_end(query)); });
          }
        });
    const auto starts_before = [](Span a, Span b) { return a.first < b.first; };
    for (int64_t matrix = 0; matrix < mask_count_ && !error; ++matrix) {
      const Span* rows = &spans_[matrix * queries];
      first_keys_[matrix] = std::min_element(rows, rows + queries, starts_before)->first;
    }
    return error;
  }

  // Returns the first key that any query of the head sees.
  int64_t first_key(int64_t batch, int64_t head) const {
    return mask_ ? first_keys_[mask_index(batch, head)] : 0;
  }

  Span span(int64_t batch, int64_t head, int64_t query) const {
    return mask_ ? spans_[mask_index(batch, head) * call_.queries + query]
                 : Span{0, causal_end(query), true};
  }

  // Writes what is added to a query's scores for the `keys` keys from `key` on, or kHidden, to
  // elements of `target` that lie `stride` apart. Returns whether the query sees any of those keys.
  template <class T>
  bool write_added(int64_t batch, int64_t head, int64_t query, int64_t key, int64_t keys, T* target,
                   int64_t stride) const {
    const Span seen = span(batch, head, query);
    const int64_t begin = std::clamp<int64_t>(seen.first - key, 0, keys);
    const int64_t end = std::clamp<int64_t>(seen.end - key, 0, keys);
    for (int64_t i = 0; i < keys; ++i)
      target[i * stride] = i >= begin && i < end ? T(0) : kHidden<T>;
    if (seen.is_plain) return begin < end;
    bool sees_any = false;
    with_row(batch, head, query, [&](auto added) {
      for (int64_t i = begin; i < end; ++i) {
        target[i * stride] = added(key + i);
        sees_any |= target[i * stride] != kHidden<T>;
      }
    });
    return sees_any;
  }

 private:
  int64_t mask_index(int64_t batch, int64_t head) const {
    return (call_.mask.batch ? batch : 0) * mask_heads_ + (call_.mask.head ? head : 0);
  }
  int64_t causal_end(int64_t query) const {
    return std::min(query + call_.causal_offset, call_.keys);
  }

  // Returns the span of a row that is known to see no key from `end` on.
  template <class Added>
  Span span_of(Added added, int64_t end) const {
    int64_t first = 0, plain_keys = 0;
    while (first < end && added(first) == kHidden<float>) ++first;
    if (first == end) return {call_.keys, 0, true};
    while (added(end - 1) == kHidden<float>) --end;
    for (int64_t key = first; key < end; ++key) plain_keys += added(key) == 0;
    return {first, end, plain_keys == end - first};
  }

  // As `with_row`, for the row at this offset in a mask of Entry.
  template <class Entry, class Visit>
  void with_entries(int64_t offset, Visit visit) const {
    const Entry* const row = static_cast<const Entry*>(mask_) + offset;
    visit([row, stride = call_.mask_column_stride](int64_t key) {
      if constexpr (kIsFloat<Entry>) {
        using Wide = Register<Entry>;
        const Wide entry = row[key * stride];
        return entry <= Wide(std::numeric_limits<Entry>::lowest()) ? kHidden<Wide> : entry;
      } else {
        return row[key * stride] ? 0.0f : kHidden<float>;
      }
    });
  }

  // Calls `visit(added)`, where `added(key)` returns what the mask adds to the query's score for a
  // key.
  template <class Visit>
  void with_row(int64_t batch, int64_t head, int64_t query, Visit visit) const {
    const int64_t offset =
        batch * call_.mask.batch + head * call_.mask.head + query * call_.mask.row;
    if (call_.mask_element == Scalar::kU8) return with_entries<uint8_t>(offset, visit);
    if (call_.mask_element == Scalar::kF16) return with_entries<Half>(offset, visit);
    if (call_.mask_element == Scalar::kBF16) return with_entries<BFloat16>(offset, visit);
    if (call_.mask_element == Scalar::kF32) return with_entries<float>(offset, visit);
    with_entries<double>(offset, visit);
  }

  const Attention& call_;
  const void* mask_;
  int64_t mask_heads_, mask_count_;  // How many masks differ along the heads, and in all.
  Allocation<Span> spans_;
  Allocation<int64_t> first_keys_;
};

}  // namespace redux::cpu
