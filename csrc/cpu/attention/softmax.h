// The elementwise steps of attention, as docs/products.md gives them. They work on blocks whose
// rows are `lanes` long, in loops that the compiler turns into vectors.
#pragma once

#include "common/elementary.h"
#include "cpu/attention/masks.h"
#include "cpu/blocks.h"

namespace redux::cpu {

constexpr int64_t kKeysPerBlock = 64;
// A tile has at most this many queries, or backward keys, with one in each lane.
constexpr int64_t kTileLanes = 64;

// Returns a score plus what the mask adds. A hidden key stays hidden even if its score is NaN.
template <class T>
REDUX_INLINE T masked(T score, T added) {
  return added == kHidden<T> ? added : score + added;
}

// The online softmax of each query of a tile, over the keys so far: the largest score, and the sum
// of the weights `exp(score - shift)`.
template <class T>
struct OnlineSoftmax {
  T row_max[kTileLanes], row_sum[kTileLanes];

  REDUX_INLINE T shift(int lane) const { return row_max[lane] == kHidden<T> ? 0 : row_max[lane]; }
  T inverse_sum(int lane) const { return row_sum[lane] == 0 ? 0 : 1 / row_sum[lane]; }
};

// One block of keys against a tile of queries. Its matrices have a lane for each query.
template <class T>
struct KeyBlock {
  T* scores;              // A row for each key: its products with the queries, before the scale.
  const T* added;         // What the mask adds to those, or null if every key is plainly seen.
  const T* weight_grads;  // `grad . value` for each key and query. It is null forward.
  const T* deltas;        // Backward, `grad . out` for each query.
  T* totals;              // The weighted sums so far, in `total_rows` rows.
  int64_t keys, total_rows, lanes;
  T scale;
};

// Takes a block into the softmax, kWidth lanes at a time, and rescales the totals to the new
// maximum. The scores become the weights, or backward `weight * (weight_grad - delta)`.
template <class T, int kWidth>
REDUX_INLINE void advance_softmax(KeyBlock<T> block, OnlineSoftmax<T>* softmax) {
  for (int64_t lane = 0; lane < block.lanes; lane += kWidth) {
    T row_max[kWidth], shift[kWidth], rescale[kWidth], terms[kKeysPerBlock][kWidth];
    for_each_in_block<kWidth>([&](int i) { row_max[i] = softmax->row_max[lane + i]; });
    for (int64_t key = 0, row = lane; key < block.keys; ++key, row += block.lanes) {
      T* const score = terms[key];
      for_each_in_block<kWidth>([&](int i) { score[i] = block.scores[row + i] * block.scale; });
      if (block.added)
        for_each_in_block<kWidth>(
            [&](int i) { score[i] = masked(score[i], block.added[row + i]); });
      for_each_in_block<kWidth>(
          [&](int i) { row_max[i] = score[i] > row_max[i] ? score[i] : row_max[i]; });
    }
    for_each_in_block<kWidth>([&](int i) {
      shift[i] = row_max[i] == kHidden<T> ? 0 : row_max[i];
      rescale[i] = exp_of(softmax->row_max[lane + i] - shift[i]);
      softmax->row_max[lane + i] = row_max[i];
    });
    for (int64_t key = 0, row = lane; key < block.keys; ++key, row += block.lanes) {
      for_each_in_block<kWidth>(
          [&](int i) { block.scores[row + i] = terms[key][i] = exp_of(terms[key][i] - shift[i]); });
      if (!block.weight_grads) continue;
      for_each_in_block<kWidth>([&](int i) {
        block.scores[row + i] *= block.weight_grads[row + i] - block.deltas[lane + i];
      });
    }

    // Sum the weights: neighbours in pairs, and then the upper half onto the lower until one is
    // left.
    std::fill_n(&terms[0][0] + block.keys * kWidth, (kKeysPerBlock - block.keys) * kWidth, T(0));
    for (int key = 0; key < kKeysPerBlock; key += 2) {
      for_each_in_block<kWidth>([&](int i) { terms[key][i] += terms[key + 1][i]; });
    }
    for (int half = kKeysPerBlock / 2; half > 1; half /= 2) {
#pragma GCC unroll 1
      for (int key = 0; key < half; key += 2) {
        for_each_in_block<kWidth>([&](int i) { terms[key][i] += terms[key + half][i]; });
      }
    }
    for_each_in_block<kWidth>([&](int i) {
      softmax->row_sum[lane + i] = softmax->row_sum[lane + i] * rescale[i] + terms[0][i];
    });
    for (int64_t index = 0, row = lane; index < block.total_rows; ++index, row += block.lanes) {
      for_each_in_block<kWidth>([&](int i) { block.totals[row + i] *= rescale[i]; });
    }
  }
}

// What the backward's pass over the queries leaves, of each query, for its pass over the keys.
template <class T>
struct Statistics {
  T shift, inverse_sum, delta;
};

// For the pass over the keys, whose matrices have a row for each query and a lane for each key. The
// scores become the softmax's weights, and `grads` turns from their gradient into the scores' one.
template <class T>
REDUX_INLINE void rebuild_weights(T* __restrict scores, T* __restrict grads,
                                  const T* __restrict added, const Statistics<T>* statistics,
                                  int64_t queries, int64_t lanes, T scale) {
  for (int64_t query = 0; query < queries; ++query) {
    const auto [shift, inverse_sum, delta] = statistics[query];
    for (int64_t i = query * lanes; i < (query + 1) * lanes; ++i) {
      scores[i] = exp_of(masked(scores[i] * scale, added[i]) - shift) * inverse_sum;
      grads[i] = scores[i] * (grads[i] - delta);
    }
  }
}

}  // namespace redux::cpu
