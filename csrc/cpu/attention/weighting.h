// The elementwise steps that the forward and the backward pass share: from the product of a query
// and a key to its score, and dropout. They work on one query's row, with a key in each lane.
#pragma once

#include "common/elementary.h"
#include "cpu/attention/visibility.h"
#include "cpu/blocks.h"

namespace redux::cpu {

// Calls `visit(key)` for each key of a block, in a loop that becomes vector instructions.
template <class Visit>
REDUX_INLINE void for_each_key(Visit visit) {
  for_each_in_block<kKeysPerBlock>(visit);
}

// Returns the larger of two values. It ignores a NaN in `next`.
template <class T>
REDUX_INLINE T larger(T so_far, T next) {
  return next > so_far ? next : so_far;
}

// Combines the upper half of kCount values into the lower half, again and again, and returns the
// one value that is left.
template <int kCount, class T, class Combine>
REDUX_INLINE T fold_halves(const T* values, Combine combine) {
  if constexpr (kCount == 2) {
    return combine(values[0], values[1]);
  } else {
    T lower[kCount / 2];
    for_each_in_block<kCount / 2>(
        [&](int i) { lower[i] = combine(values[i], values[i + kCount / 2]); });
    return fold_halves<kCount / 2>(lower, combine);
  }
}

// Returns the largest of kKeysPerBlock values that is not NaN, or -inf if there is none.
template <class T>
REDUX_INLINE T largest_in_block(const T* values) {
  constexpr int kQuarter = kKeysPerBlock / 4;
  T largest[kQuarter];
  for_each_in_block<kQuarter>([&](int i) {
    T so_far = kHidden<T>;
    for (int quarter = 0; quarter < 4; ++quarter) {
      so_far = larger(so_far, values[quarter * kQuarter + i]);
    }
    largest[i] = so_far;
  });
  return fold_halves<kQuarter>(largest, [](T a, T b) { return larger(a, b); });
}

// Turns products into scores, with the call's scale and soft cap.
template <class T>
struct Scoring {
  explicit Scoring(const Weighting& weighting)
      : has_softcap(weighting.softcap != 0),
        scale(weighting.scale),
        softcap(weighting.softcap),
        inverse_softcap(has_softcap ? 1 / weighting.softcap : 0) {}

  // Overwrites a block of products with their scores. `terms` may be null if all are 0. A hidden
  // key's score is -inf, even if its product is NaN. With a soft cap, `tanhs` gets each tanh.
  REDUX_INLINE void score_block(T* scores, const T* terms, T* tanhs) const {
    if (has_softcap) {
      for_each_key([&](int key) {
        tanhs[key] = tanh_of(scores[key] * scale * inverse_softcap);
        scores[key] = tanhs[key] * softcap;
      });
    } else {
      for_each_key([&](int key) { scores[key] *= scale; });
    }
    if (!terms) return;
    for_each_key([&](int key) {
      const T sum = scores[key] + terms[key];
      scores[key] = terms[key] == kHidden<T> ? kHidden<T> : sum;
    });
  }

  bool has_softcap;
  T scale, softcap, inverse_softcap;
};

// Decides which of one query's weights are dropped, by the hash that docs/attention.md gives.
class Dropout {
 public:
  Dropout(const Call& call, const Sequence& sequence, const Query& query)
      : is_on_(call.buffers.seeds), threshold_(call.weighting.dropout_threshold) {
    if (!is_on_) return;
    const uint64_t* seeds = static_cast<const uint64_t*>(call.buffers.seeds);
    const uint64_t seed = seeds[call.seeds.offset_of(sequence.batch, query.head, 0)];
    first_addend_ = uint32_t(seed) + uint32_t(query.index) * 0x9E3779B1u;
    second_addend_ = uint32_t(seed >> 32) + uint32_t(query.index) * 0xC2B2AE3Du;
  }

  // Puts 0 in place of the dropped values of a block whose keys start at `first_key`.
  template <class T>
  REDUX_INLINE void drop_in_block(T* values, int64_t first_key) const {
    if (!is_on_) return;
    for_each_key([&](int key) {
      uint32_t hash = first_addend_ + (uint32_t(first_key) + key) * 0x85EBCA77u;
      hash = (hash ^ (hash >> 16)) * 0x7FEB352Du + second_addend_;
      hash = (hash ^ (hash >> 15)) * 0x846CA68Bu;
      values[key] = hash < threshold_ ? 0 : values[key];
    });
  }

 private:
  bool is_on_;
  uint32_t threshold_, first_addend_ = 0, second_addend_ = 0;
};

}  // namespace redux::cpu
