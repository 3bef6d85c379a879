// Which keys a query sees, given the causal limit, the window and the mask.
//
// A key that a query does not see is "hidden". A "mask term" is the value that is added to one
// score: a float mask's entry, 0 for a key that is simply seen, or -inf for a hidden key.
#pragma once

#include <limits>
#include <vector>

#include "cpu/attention/call.h"

namespace redux::cpu {

// Keys are taken this many at a time. Changing it would change the results' bits.
constexpr int64_t kKeysPerBlock = 64;

// The score of a hidden key, and also its mask term.
template <class T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

// The keys from the first that a query sees to its last. For example, the boolean row 0 1 0 1 has
// the span [1, 4), which has a hole.
struct Span : Range {
  bool has_holes = false;     // Whether any key in the span is hidden.
  bool has_terms = false;     // Whether any mask term in the span is not 0.
  double highest_hiding = 0;  // An entry of the query's mask hides its key if it is at most this.
};

// One query of one head.
struct Query {
  int64_t head, index;  // `index` counts from the start of the sequence.
  Span span;
};

// Tells which keys the queries of one call see. T is the dtype of the arithmetic.
template <class T>
class VisibleKeys {
 public:
  explicit VisibleKeys(const Call& call);

  // Reads the mask, and stores the span of each of its rows. This must be called first. A mask that
  // is broadcast over the batch or the heads is read only once. Returns null, or an error message.
  const char* find_spans();

  Query query(const Sequence& sequence, int64_t head, int64_t index) const {
    if (!call_.buffers.mask) return {head, index, {window_of(sequence, index)}};
    const int64_t matrix =
        (call_.mask.batch ? sequence.batch : 0) * mask_heads_ + (call_.mask.head ? head : 0);
    return {head, index, spans_[matrix * sequence.queries + index]};
  }

  // Writes a query's mask terms for `keys`, which must lie in a span that `has_terms`.
  void read_terms(const Sequence& sequence, const Query& query, Range keys, T* terms) const;

  // Writes kKeysPerBlock mask terms: those of any `keys`, and then -inf to fill the block.
  void read_block(const Sequence& sequence, const Query& query, Range keys, T* terms) const;

  // Returns whether a query sees any of `keys`, of which there are at most kKeysPerBlock.
  bool sees_any(const Sequence& sequence, const Query& query, Range keys) const {
    keys = keys.intersection(query.span);
    return !keys.is_empty() && (!query.span.has_holes || mask_shows_any(sequence, query, keys));
  }

 private:
  // Returns the keys that the window and the causal limit leave to a query.
  Range window_of(const Sequence& sequence, int64_t index) const {
    const Visibility& limits = call_.visibility;
    const int64_t own_place = index + sequence.keys - sequence.queries;
    const Range window{own_place - limits.left, own_place + limits.right + 1};
    return window.intersection({0, sequence.keys})
        .intersection({0, limits.is_causal ? index + 1 : sequence.keys});
  }

  bool mask_shows_any(const Sequence& sequence, const Query& query, Range keys) const;
  double highest_hiding_entry(const Sequence& sequence, Query query, Range window) const;
  Span span_in_mask(const Sequence& sequence, int64_t head, int64_t index) const;

  const Call& call_;
  int64_t mask_heads_;       // The mask's distinct matrices for each element of the batch.
  std::vector<Span> spans_;  // One for each row of each distinct matrix.
  // The loop that turns entries of the mask's dtype into mask terms, and that dtype's lowest value.
  void (*convert_entries_)(const void*, int64_t, int64_t, int64_t, T, T*);
  double lowest_entry_;
};

}  // namespace redux::cpu
