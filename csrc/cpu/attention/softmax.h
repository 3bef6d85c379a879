// The online softmax of one query: over the blocks of one split, and then over the splits' states.
// docs/attention.md gives the formulas.
#pragma once

#include <bitset>

#include "cpu/attention/weighting.h"

namespace redux::cpu {

// The softmax starts afresh after this many keys. Changing it would change the results' bits.
constexpr int64_t kKeysPerSplit = 1024;
constexpr int64_t kBlocksPerSplit = kKeysPerSplit / kKeysPerBlock;

// Returns what the softmax subtracts from the scores. Subtracting -inf from itself would give NaN.
template <class T>
REDUX_INLINE T shift_for(T row_max) {
  return row_max == kHidden<T> ? 0 : row_max;
}

// The softmax over some of a query's keys: their largest score, and the sum of their weights.
template <class T>
struct Softmax {
  T row_max = kHidden<T>, row_sum = 0;
};

// One split of one query's keys.
template <class T>
struct Split {
  Range keys;
  std::bitset<kBlocksPerSplit> seen_blocks;  // The blocks in which the query sees some key.
  // What the weighted sum of the values is multiplied by, before each block is added to it.
  T rescales[kBlocksPerSplit];
};

// Sums a block's weights. First neighbours are added in pairs, and then the upper half of those
// sums is added onto the lower half until one is left. With 8 keys, that would be
//
//   ((w0 + w1) + (w4 + w5)) + ((w2 + w3) + (w6 + w7)).
//
// Every backend uses this order, so that devices agree bitwise. It suits a GPU, where a thread
// holds pairs of neighbouring keys 8 apart in a tensor core's result.
template <int kKeys, class T>
REDUX_INLINE T sum_of_block(const T* weights) {
  using Eight = typename VectorOf<T, 8 * sizeof(T)>::type;
  // Both lanes of a pair hold the pair's sum, which is quicker than packing the sums together.
  Eight sums[kKeys / 8];
  for (int i = 0; i < kKeys / 8; ++i) {
    Eight w;
    std::memcpy(&w, weights + 8 * i, sizeof(w));
    sums[i] = w + Eight{w[1], w[0], w[3], w[2], w[5], w[4], w[7], w[6]};
  }
#pragma GCC unroll 4
  for (int half = kKeys / 16; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return (sums[0][0] + sums[0][4]) + (sums[0][2] + sums[0][6]);
}

// Runs the softmax over one split, and sets its `rescales`. On entry, `row` has the products of the
// query and the split's keys, in the blocks that it sees. On return it has the weights, with zeros
// for hidden and dropped keys. Up to kKeys elements after them are overwritten. `terms` may be null
// if all mask terms are 0.
//
// kKeys is kKeysPerBlock, or less if the whole split has at most kKeys keys. That changes no bit,
// since it only leaves out weights of zero.
template <int kKeys, class T>
REDUX_INLINE void weigh_split(Scoring<T> scoring, Dropout dropout, const T* terms, T* row,
                              Split<T>* split, Softmax<T>* softmax) {
  const int64_t keys = split->keys.size();
  const int64_t blocks = kKeys < kKeysPerBlock ? 1 : ceil_div(keys, kKeysPerBlock);
  // The maxima are found first, so that no block's exponentials wait for them. Entry b is the
  // largest score before block b.
  T maxima[kBlocksPerSplit + 1] = {kHidden<T>};
  for (int64_t block = 0, start = 0; block < blocks; ++block, start += kKeys) {
    maxima[block + 1] = maxima[block];
    if (!split->seen_blocks[block]) continue;
    T* const scores = row + start;
    T tanhs[kKeys];
    scoring.template score_block<kKeys>(scores, terms ? terms + start : nullptr, tanhs);
    if (const int used = keys - start; used < kKeys) {
      for_each_in_block<kKeys>(
          [&](int key) { scores[key] = key < used ? scores[key] : kHidden<T>; });
    }
    maxima[block + 1] = larger(maxima[block], largest_in_block<kKeys>(scores));
  }

  T row_sum = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    T* const weights = row + block * kKeys;
    split->rescales[block] = 1;
    if (!split->seen_blocks[block]) {
      std::fill_n(weights, kKeys, T(0));
      continue;
    }
    const T earlier_max = maxima[block], shift = shift_for(maxima[block + 1]);
    // In the first block, the sums are still zero and need no rescaling.
    if (block > 0) split->rescales[block] = exp_of(earlier_max - shift);
    for_each_in_block<kKeys>([&](int key) { weights[key] = exp_of(weights[key] - shift); });
    row_sum = row_sum * split->rescales[block] + sum_of_block<kKeys>(weights);
    dropout.drop_in_block<kKeys>(weights, split->keys.first + block * kKeys);
  }
  *softmax = {maxima[blocks], row_sum};
}

// Returns the fastest `weigh_split` for a split of this many keys.
template <class T>
auto weigh_split_for(int64_t keys) {
  static const auto of_16 = vectorized<weigh_split<16, T>>(),
                    of_32 = vectorized<weigh_split<32, T>>();
  static const auto of_any = widest<weigh_split<kKeysPerBlock, T>>();
  return keys <= 16 ? of_16 : keys <= 32 ? of_32 : of_any;
}

// Merges a later state into a query's state. A state is a Softmax and a total, which is the
// weighted sum of the values and has `size` elements. A null `later_total` stands for zeros.
template <class T>
REDUX_INLINE void merge_states(Softmax<T>* softmax, T* __restrict total, Softmax<T> later,
                               const T* __restrict later_total, int64_t size) {
  const T row_max = larger(softmax->row_max, later.row_max), shift = shift_for(row_max);
  const T factor = exp_of(softmax->row_max - shift), later_factor = exp_of(later.row_max - shift);
  *softmax = {row_max, std::fma(later.row_sum, later_factor, softmax->row_sum * factor)};
  for (int64_t i = 0; i < size; ++i) {
    total[i] = std::fma(later_total ? later_total[i] : 0, later_factor, total[i] * factor);
  }
}

// Computes the inverse sum and the log-sum-exp of `count` queries, after all their keys.
template <class T>
REDUX_INLINE void finish_softmaxes(const Softmax<T>* softmaxes, int64_t count,
                                   T* __restrict inverse_sums, T* __restrict log_sum_exps) {
  for (int64_t i = 0; i < count; ++i) {
    const T row_sum = softmaxes[i].row_sum;
    const T inverse = 1 / row_sum, log_sum_exp = softmaxes[i].row_max + log_of(row_sum) + 0;
    inverse_sums[i] = row_sum == 0 ? 0 : inverse;
    log_sum_exps[i] = row_sum == 0 ? kHidden<T> : log_sum_exp;
  }
}

}  // namespace redux::cpu
