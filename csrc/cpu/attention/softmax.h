// The elementwise steps of attention: the online softmax, and its counterpart in the backward pass.
// docs/products.md gives the formulas.
//
// A tile is the set of queries that one thread computes together. (In the backward pass over the
// keys, it is a set of keys.) The matrices here are row-major with one column per member of the
// tile, so the loops along a row become vector instructions.
//
// A key is hidden from a query that may not attend to it. Its score is then kHiddenScore, which is
// -inf. A mask term is the value that the mask adds to one score (masks.h).
#pragma once

#include "common/elementary.h"
#include "cpu/attention/masks.h"
#include "cpu/blocks.h"

namespace redux::cpu {

constexpr int64_t kKeysPerBlock = 64;
// The greatest number of queries, or of keys, in a tile.
constexpr int64_t kTileSize = 64;

// Returns a score plus its mask term. A hidden key stays hidden even if its score is NaN.
template <class T>
REDUX_INLINE T masked(T score, T mask_term) {
  return mask_term == kHiddenScore<T> ? mask_term : score + mask_term;
}

// The state of the online softmax for each query of a tile, over the keys so far: the largest
// score, and the sum of the weights `exp(score - shift)`. The shift is the largest score, or 0
// while every key has been hidden, since -inf - -inf would be NaN.
template <class T>
struct OnlineSoftmax {
  T max_score[kTileSize], weight_sum[kTileSize];

  REDUX_INLINE T shift(int column) const {
    return max_score[column] == kHiddenScore<T> ? 0 : max_score[column];
  }
  T inverse_sum(int column) const { return weight_sum[column] == 0 ? 0 : 1 / weight_sum[column]; }
};

// One block of at most kKeysPerBlock keys against a tile of queries. Each matrix has `columns`
// columns: one per query, and then padding.
template <class T>
struct KeyBlock {
  T* scores;              // (keys, columns): `key . query`, not yet scaled.
  const T* mask_terms;    // (keys, columns), or null if all the terms are 0.
  const T* weight_grads;  // (keys, columns): `grad . value`. Null in the forward pass.
  const T* deltas;        // `grad . out` for each query. Read only in the backward pass.
  // (result_size, columns): the sums over the earlier blocks, which become the attention's result
  // or, in the backward pass, the queries' gradient.
  T* weighted_sums;
  int64_t keys, result_size, columns;
  T scale;
};

// Updates the softmax with one block of keys, and rescales the weighted sums to the new maximum. It
// overwrites the scores with the weights or, in the backward pass, with
// `weight * (weight_grad - delta)`. The caller then adds this block's share to the weighted sums.
// `block.columns` must be a multiple of kWidth, the number of columns that are processed at a time.
template <class T, int kWidth>
REDUX_INLINE void advance_softmax(KeyBlock<T> block, OnlineSoftmax<T>* softmax) {
  for (int64_t column = 0; column < block.columns; column += kWidth) {
    T max_score[kWidth], shift[kWidth], rescale[kWidth], terms[kKeysPerBlock][kWidth];
    for_each_in_block<kWidth>([&](int i) { max_score[i] = softmax->max_score[column + i]; });
    for (int64_t key = 0, offset = column; key < block.keys; ++key, offset += block.columns) {
      T* const score = terms[key];
      for_each_in_block<kWidth>([&](int i) { score[i] = block.scores[offset + i] * block.scale; });
      if (block.mask_terms)
        for_each_in_block<kWidth>(
            [&](int i) { score[i] = masked(score[i], block.mask_terms[offset + i]); });
      for_each_in_block<kWidth>(
          [&](int i) { max_score[i] = score[i] > max_score[i] ? score[i] : max_score[i]; });
    }
    for_each_in_block<kWidth>([&](int i) {
      shift[i] = max_score[i] == kHiddenScore<T> ? 0 : max_score[i];
      rescale[i] = exp_of(softmax->max_score[column + i] - shift[i]);
      softmax->max_score[column + i] = max_score[i];
    });
    for (int64_t key = 0, offset = column; key < block.keys; ++key, offset += block.columns) {
      for_each_in_block<kWidth>([&](int i) {
        block.scores[offset + i] = terms[key][i] = exp_of(terms[key][i] - shift[i]);
      });
      if (!block.weight_grads) continue;
      for_each_in_block<kWidth>([&](int i) {
        block.scores[offset + i] *= block.weight_grads[offset + i] - block.deltas[column + i];
      });
    }

    // Sum the weights. First neighbours are added in pairs, and then the upper half of those sums
    // is added onto the lower half until one is left. With 8 keys, that would be
    //
    //   ((w0 + w1) + (w4 + w5)) + ((w2 + w3) + (w6 + w7)).
    //
    // Every backend must use this order, so that devices agree bitwise. It suits a GPU, where a
    // thread holds pairs of neighbouring keys 8 apart in a tensor core's result.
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
      softmax->weight_sum[column + i] = softmax->weight_sum[column + i] * rescale[i] + terms[0][i];
    });
    for (int64_t index = 0, offset = column; index < block.result_size;
         ++index, offset += block.columns) {
      for_each_in_block<kWidth>([&](int i) { block.weighted_sums[offset + i] *= rescale[i]; });
    }
  }
}

// The values of one query that the backward pass computes while it goes over the queries, and needs
// again when it goes over the keys. `delta` is `grad . out`.
template <class T>
struct Statistics {
  T shift, inverse_sum, delta;
};

// Recomputes the softmax in the backward pass over the keys, where the matrices have one row per
// query and one column per key. On entry, `scores` holds the unscaled `query . key`, and `grads`
// holds the gradient of the weights. On return, `scores` holds the normalized weights, and `grads`
// holds the gradient of the scores.
template <class T>
REDUX_INLINE void rebuild_weights(T* __restrict scores, T* __restrict grads,
                                  const T* __restrict mask_terms, const Statistics<T>* statistics,
                                  int64_t queries, int64_t columns, T scale) {
  for (int64_t query = 0; query < queries; ++query) {
    const auto [shift, inverse_sum, delta] = statistics[query];
    for (int64_t i = query * columns; i < (query + 1) * columns; ++i) {
      scores[i] = exp_of(masked(scores[i] * scale, mask_terms[i]) - shift) * inverse_sum;
      grads[i] = scores[i] * (grads[i] - delta);
    }
  }
}

}  // namespace redux::cpu
