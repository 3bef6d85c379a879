// The elementwise steps that the forward and the backward pass share: from the product of a query
// and a key to its score, and dropout. They work on one query's row, with a key in each lane.
// Each takes one block of kKeys keys, which is kKeysPerBlock unless the whole row is shorter.
#pragma once

#include "common/elementary.h"
#include "cpu/attention/visibility.h"
#include "cpu/blocks.h"

namespace redux::cpu {

// Returns the larger of two values. It ignores a NaN in `next`.
template <class T>
REDUX_INLINE T larger(T so_far, T next) {
  return next > so_far ? next : so_far;
}

// Returns the largest of kKeys values that is not NaN, or -inf if there is none. It keeps the
// larger of each value and its counterpart in the upper half, until one is left.
template <int kKeys, bool kMayHaveNan = true, class T>
REDUX_INLINE T largest_in_block(const T* values) {
  if constexpr (kKeys == 2) {
    return larger(values[0], values[1]);
  } else {
    T lower[kKeys / 2];
    for_each_in_block<kKeys / 2>([&](int i) {
      const T own = kMayHaveNan ? larger(kHidden<T>, values[i]) : values[i];
      lower[i] = larger(own, values[i + kKeys / 2]);
    });
    return largest_in_block<kKeys / 2, /*kMayHaveNan=*/false>(lower);
  }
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
  template <int kKeys>
  REDUX_INLINE void score_block(T* scores, const T* terms, T* tanhs) const {
    if (has_softcap) {
      for_each_in_block<kKeys>([&](int key) {
        tanhs[key] = tanh_of(scores[key] * scale * inverse_softcap);
        scores[key] = tanhs[key] * softcap;
      });
    } else {
      for_each_in_block<kKeys>([&](int key) { scores[key] *= scale; });
    }
    if (!terms) return;
    for_each_in_block<kKeys>([&](int key) {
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
  template <int kKeys, class T>
  REDUX_INLINE void drop_in_block(T* values, int64_t first_key) const {
    if (!is_on_) return;
    for_each_in_block<kKeys>([&](int key) {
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
