// Implements the parts of `VisibleKeys` (visibility.h) that read the mask.
#include "cpu/attention/visibility.h"

#include "cpu/attention/weighting.h"
#include "cpu/parallel.h"

namespace redux::cpu {
namespace {

// No higher entry of a float mask hides a key. It leaves room for a bias added to -1e4.
constexpr double kHighestHidingEntry = -8192;

// A whole row of the mask is read in parts of this many keys.
constexpr int64_t kKeysPerRead = 8 * kKeysPerBlock;

// Turns `count` entries of a mask into mask terms. The entries start at `offset`.
template <class Entry, class T>
REDUX_INLINE void convert_entries(const void* mask, int64_t offset, int64_t stride, int64_t count,
                                  T highest_hiding, T* __restrict terms) {
  const Entry* const entries = static_cast<const Entry*>(mask) + offset;
  const auto term_of = [&](Entry entry) -> T {
    if constexpr (kIsFloat<Entry>) {
      const T wide = Register<Entry>(entry);
      return wide <= highest_hiding ? kHidden<T> : wide;
    } else {
      return entry ? 0 : kHidden<T>;
    }
  };
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) terms[i] = term_of(entries[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) terms[i] = term_of(entries[i * stride]);
  }
}

// Returns how many of the terms equal `value`.
template <class T>
int count_equal(const T* terms, int count, T value) {
  int equal = 0;
  for (int i = 0; i < count; ++i) equal += terms[i] == value;
  return equal;
}

}  // namespace

template <class T>
VisibleKeys<T>::VisibleKeys(const Call& call)
    : call_(call), mask_heads_(call.mask.head ? call.heads : 1) {
  const auto choose = [&](auto entry) {
    using Entry = decltype(entry);
    convert_entries_ = vectorized<convert_entries<Entry, T>>();
    lowest_entry_ = Register<Entry>(std::numeric_limits<Entry>::lowest());
  };
  // A mask is boolean, or is in float32 or in the dtype of the queries.
  const Scalar element = call.visibility.mask_element;
  if (element == Scalar::kU8) {
    choose(uint8_t{});
  } else if (element == Scalar::kF32) {
    choose(float{});
  } else if constexpr (std::is_same_v<T, double>) {
    choose(double{});
  } else if (element == Scalar::kF16) {
    choose(Half{});
  } else {
    choose(BFloat16{});
  }
}

template <class T>
const char* VisibleKeys<T>::find_spans() {
  if (!call_.buffers.mask) return nullptr;
  // Only a padded batch has a mask, so all sequences have the same lengths.
  const int64_t queries = call_.sequences.queries;
  spans_.resize((call_.mask.batch ? call_.sequences.number : 1) * mask_heads_ * queries);
  return parallel_for(spans_.size(), call_.sequences.keys + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t matrix = row / queries;
      const Sequence& sequence = call_.all_sequences[matrix / mask_heads_];
      spans_[row] = span_in_mask(sequence, matrix % mask_heads_, row % queries);
    }
  });
}

template <class T>
void VisibleKeys<T>::read_terms(const Sequence& sequence, const Query& query, Range keys,
                                T* terms) const {
  const int64_t stride = call_.visibility.mask_column_stride;
  const int64_t row = call_.mask.offset_of(sequence.batch, query.head, query.index);
  convert_entries_(call_.buffers.mask, row + keys.first * stride, stride, keys.size(),
                   T(query.span.highest_hiding), terms);
}

template <class T>
void VisibleKeys<T>::read_block(const Sequence& sequence, const Query& query, Range keys,
                                T* terms) const {
  const Range inside = keys.intersection(query.span);
  if (inside.size() < kKeysPerBlock) std::fill_n(terms, kKeysPerBlock, kHidden<T>);
  if (inside.is_empty()) return;
  terms += inside.first - keys.first;
  if (query.span.has_terms) {
    read_terms(sequence, query, inside, terms);
  } else {
    std::fill_n(terms, inside.size(), T(0));
  }
}

// Does the work of `sees_any` for keys that lie in a span with holes.
template <class T>
bool VisibleKeys<T>::mask_shows_any(const Sequence& sequence, const Query& query,
                                    Range keys) const {
  T terms[kKeysPerBlock];
  read_terms(sequence, query, keys, terms);
  return terms[0] != kHidden<T> || count_equal(terms, keys.size(), kHidden<T>) < keys.size();
}

// Returns the highest entry that hides a key in a query's row of a float mask. That is twice the
// largest entry in its window, kept between the dtype's lowest value and kHighestHidingEntry.
template <class T>
double VisibleKeys<T>::highest_hiding_entry(const Sequence& sequence, Query query,
                                            Range window) const {
  query.span.highest_hiding = kHidden<double>;  // With this, the terms are the entries themselves.
  double largest = kHidden<double>;
  // Once an entry is high enough, the later ones cannot change the answer.
  for (int64_t key = window.first; key < window.end && 2 * largest < kHighestHidingEntry;
       key += kKeysPerBlock) {
    T entries[kKeysPerBlock];
    const Range keys = window.part(key, kKeysPerBlock);
    read_terms(sequence, query, keys, entries);
    std::fill(entries + keys.size(), entries + kKeysPerBlock, kHidden<T>);
    largest = std::max<double>(largest, largest_in_block<kKeysPerBlock>(entries));
  }
  return std::clamp(2 * largest, lowest_entry_, kHighestHidingEntry);
}

// Reads one row of the mask, and returns its query's span.
template <class T>
Span VisibleKeys<T>::span_in_mask(const Sequence& sequence, int64_t head, int64_t index) const {
  const Range window = window_of(sequence, index);
  Query query{head, index, {}};
  Span& span = query.span;
  if (call_.visibility.mask_element != Scalar::kU8) {
    span.highest_hiding = highest_hiding_entry(sequence, query, window);
  }
  int64_t seen_keys = 0, zero_terms = 0;
  for (int64_t key = window.first; key < window.end; key += kKeysPerRead) {
    T terms[kKeysPerRead];
    const Range keys = window.part(key, kKeysPerRead);
    read_terms(sequence, query, keys, terms);
    const int64_t seen_here = keys.size() - count_equal(terms, keys.size(), kHidden<T>);
    if (seen_here == 0) continue;
    seen_keys += seen_here;
    zero_terms += count_equal(terms, keys.size(), T(0));
    Range seen = keys;
    while (terms[seen.first - key] == kHidden<T>) ++seen.first;
    while (terms[seen.end - 1 - key] == kHidden<T>) --seen.end;
    span.include(seen);
  }
  span.has_holes = seen_keys < span.size();
  span.has_terms = zero_terms < span.size();
  return span;
}

template class VisibleKeys<float>;
template class VisibleKeys<double>;

}  // namespace redux::cpu
