// Finds which keys each query may attend to, and what the mask adds to their scores.
//
// A query "sees" a key that it may attend to, and any other key is "hidden" from it. A mask term is
// the value that is added to one score: a float mask's entry, 0 for true, or -inf for a hidden key.
#pragma once

#include <limits>

#include "cpu/attention/params.h"
#include "cpu/convert.h"
#include "cpu/scratch.h"

namespace redux::cpu {

// The score of a hidden key, and also its mask term.
template <class T>
constexpr T kHiddenScore = -std::numeric_limits<T>::infinity();

// The range of keys [first, end) outside which a query sees none. `is_unmasked` says that every
// mask term in the range is 0, so the mask need not be read again. For example, the boolean row 0 1
// 1 0 has the span {1, 3, true}, and 0 1 0 1 has {1, 4, false}. If the query sees no key, `first`
// is the number of keys and `end` is 0.
struct Span {
  int64_t first, end;
  bool is_unmasked;

  // Both methods ask about the block of `keys` keys that starts at `key`.
  bool overlaps(int64_t key, int64_t keys) const { return first < key + keys && key < end; }
  bool covers_unmasked(int64_t key, int64_t keys) const {
    return is_unmasked && first <= key && key + keys <= end;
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

  // Reads the mask, and stores the span of each of its rows. Returns null, or an error message.
  const char* find_spans() {
    if (!spans_ || !first_keys_) return kOutOfHostMemory;
    if (!mask_) return nullptr;
    const int64_t queries = call_.queries;
    const char* error =
        parallel_for(mask_count_ * queries, call_.keys, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t matrix = row / queries, query = row % queries;
            with_row(matrix / mask_heads_, matrix % mask_heads_, query,
                     [&](auto mask_term) { spans_[row] = span_of(mask_term, causal_end(query)); });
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
                 : Span{0, causal_end(query), /*is_unmasked=*/true};
  }

  // Writes one query's mask terms for the `keys` keys from `key` on, to elements of `target` that
  // lie `stride` apart. The terms include the causal limit. Returns whether the query sees any of
  // those keys.
  template <class T>
  bool write_mask_terms(int64_t batch, int64_t head, int64_t query, int64_t key, int64_t keys,
                        T* target, int64_t stride) const {
    const Span seen = span(batch, head, query);
    const int64_t begin = std::clamp<int64_t>(seen.first - key, 0, keys);
    const int64_t end = std::clamp<int64_t>(seen.end - key, 0, keys);
    for (int64_t i = 0; i < keys; ++i)
      target[i * stride] = i >= begin && i < end ? T(0) : kHiddenScore<T>;
    if (seen.is_unmasked) return begin < end;
    bool sees_any = false;
    with_row(batch, head, query, [&](auto mask_term) {
      for (int64_t i = begin; i < end; ++i) {
        target[i * stride] = mask_term(key + i);
        sees_any |= target[i * stride] != kHiddenScore<T>;
      }
    });
    return sees_any;
  }

 private:
  // Returns the number of this head's (queries, keys) matrix among the mask's distinct matrices.
  int64_t mask_index(int64_t batch, int64_t head) const {
    return (call_.mask.batch ? batch : 0) * mask_heads_ + (call_.mask.head ? head : 0);
  }
  int64_t causal_end(int64_t query) const {
    return std::min(query + call_.causal_offset, call_.keys);
  }

  // Returns the span of one row of the mask, among the keys below `end`.
  template <class MaskTerm>
  Span span_of(MaskTerm mask_term, int64_t end) const {
    int64_t first = 0, unmasked_keys = 0;
    while (first < end && mask_term(first) == kHiddenScore<float>) ++first;
    if (first == end) return {call_.keys, 0, /*is_unmasked=*/true};
    while (mask_term(end - 1) == kHiddenScore<float>) --end;
    for (int64_t key = first; key < end; ++key) unmasked_keys += mask_term(key) == 0;
    return {first, end, unmasked_keys == end - first};
  }

  // Implements `with_row` for a mask whose elements have the type Entry. The row starts at
  // `offset`. In a float mask, the dtype's lowest value hides a key, as -inf does.
  template <class Entry, class Visit>
  void with_entries(int64_t offset, Visit visit) const {
    const Entry* const row = static_cast<const Entry*>(mask_) + offset;
    visit([row, stride = call_.mask_column_stride](int64_t key) {
      if constexpr (kIsFloat<Entry>) {
        using Wide = Register<Entry>;
        const Wide entry = row[key * stride];
        return entry <= Wide(std::numeric_limits<Entry>::lowest()) ? kHiddenScore<Wide> : entry;
      } else {
        return row[key * stride] ? 0.0f : kHiddenScore<float>;
      }
    });
  }

  // Calls `visit(mask_term)` once, where `mask_term(key)` returns this query's mask term for a key.
  // The causal limit is not applied.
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
  int64_t mask_heads_, mask_count_;  // Distinct matrices per batch element, and in total.
  Allocation<Span> spans_;
  Allocation<int64_t> first_keys_;
};

}  // namespace redux::cpu
