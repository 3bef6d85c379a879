// The elementwise steps of attention, on blocks whose rows are `lanes` long. They follow
// docs/products.md.
#pragma once

#include "common/elementary.h"
#include "cpu/attention/masks.h"
#include "cpu/blocks.h"

namespace redux::cpu {

constexpr int64_t kKeyBlock = 64;

template <class T>
REDUX_INLINE T with_added(T score, T added) {
  return added == kHidden<T> ? added : score + added;
}

// A softmax for each lane, over the keys so far.
template <class T>
struct Softmaxes {
  T top[kKeyBlock], total[kKeyBlock];

  REDUX_INLINE T shift(int lane) const { return top[lane] == kHidden<T> ? 0 : top[lane]; }
  T share(int lane) const { return total[lane] == 0 ? 0 : 1 / total[lane]; }
};

template <class T>
struct KeyBlock {
  T* scores;                           // A row for each key. They become the weights.
  const T *added, *factors, *offsets;  // The first may be null, and the others are null forward.
  T* sums;
  int64_t keys, sum_rows, lanes;
  T scale;
};

// Takes a block into the softmaxes, and fades the sums so far to the new maximum.
template <class T, int kWidth>
REDUX_INLINE void advance(KeyBlock<T> b, Softmaxes<T>* all) {
  for (int64_t first = 0; first < b.lanes; first += kWidth) {
    T top[kWidth], shift[kWidth], fading[kWidth], terms[kKeyBlock][kWidth];
    for_each_in_block<kWidth>([&](int i) { top[i] = all->top[first + i]; });
    for (int64_t key = 0, at = first; key < b.keys; ++key, at += b.lanes) {
      T* const x = terms[key];
      for_each_in_block<kWidth>([&](int i) { x[i] = b.scores[at + i] * b.scale; });
      if (b.added)
        for_each_in_block<kWidth>([&](int i) { x[i] = with_added(x[i], b.added[at + i]); });
      for_each_in_block<kWidth>([&](int i) { top[i] = x[i] > top[i] ? x[i] : top[i]; });
    }
    for_each_in_block<kWidth>([&](int i) {
      shift[i] = top[i] == kHidden<T> ? 0 : top[i];
      fading[i] = exp_of(all->top[first + i] - shift[i]);
      all->top[first + i] = top[i];
    });
    for (int64_t key = 0, at = first; key < b.keys; ++key, at += b.lanes) {
      for_each_in_block<kWidth>(
          [&](int i) { b.scores[at + i] = terms[key][i] = exp_of(terms[key][i] - shift[i]); });
      if (!b.factors) continue;
      for_each_in_block<kWidth>(
          [&](int i) { b.scores[at + i] *= b.factors[at + i] - b.offsets[first + i]; });
    }
    std::fill_n(&terms[0][0] + b.keys * kWidth, (kKeyBlock - b.keys) * kWidth, T(0));
    // Neighbours, then halves.
    for (int key = 0; key < kKeyBlock; key += 2) {
      for_each_in_block<kWidth>([&](int i) { terms[key][i] += terms[key + 1][i]; });
    }
    for (int half = kKeyBlock / 2; half > 1; half /= 2) {
#pragma GCC unroll 1
      for (int key = 0; key < half; key += 2) {
        for_each_in_block<kWidth>([&](int i) { terms[key][i] += terms[key + half][i]; });
      }
    }
    for_each_in_block<kWidth>(
        [&](int i) { all->total[first + i] = all->total[first + i] * fading[i] + terms[0][i]; });
    for (int64_t row = 0, at = first; row < b.sum_rows; ++row, at += b.lanes) {
      for_each_in_block<kWidth>([&](int i) { b.sums[at + i] *= fading[i]; });
    }
  }
}

// What the pass over the queries leaves for the pass over the keys.
template <class T>
struct Statistics {
  T shift, share, offset;
};

// A row for each query. The scores become the softmax, and the factors the scores' gradient.
template <class T>
REDUX_INLINE void weigh(T* __restrict scores, T* __restrict factors, const T* __restrict added,
                        const Statistics<T>* rows, int64_t queries, int64_t lanes, T scale) {
  for (int64_t query = 0; query < queries; ++query) {
    const auto [shift, share, offset] = rows[query];
    for (int64_t at = query * lanes; at < (query + 1) * lanes; ++at) {
      scores[at] = exp_of(with_added(scores[at] * scale, added[at]) - shift) * share;
      factors[at] = scores[at] * (factors[at] - offset);
    }
  }
}

}  // namespace redux::cpu
