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
template <class T>
REDUX_INLINE T sum_of_block(const T* weights) {
  T pairs[kKeysPerBlock / 2];
  for_each_in_block<kKeysPerBlock / 2>(
      [&](int i) { pairs[i] = weights[2 * i] + weights[2 * i + 1]; });
  return fold_halves<kKeysPerBlock / 2>(pairs, [](T a, T b) { return a + b; });
}

// Runs the softmax over one split, and sets its `rescales`. On entry, `row` has the products of the
// query and the split's keys, in the blocks that it sees. On return it has the weights, with zeros
// for hidden and dropped keys and up to the end of the last block. `terms` may be null if all mask
// terms are 0.
template <class T>
REDUX_INLINE void weigh_split(Scoring<T> scoring, Dropout dropout, const T* terms, T* row,
                              Split<T>* split, Softmax<T>* softmax) {
  const int64_t keys = split->keys.size(), blocks = ceil_div(keys, kKeysPerBlock);
  // The maxima are found first, so that no block's exponentials wait for them. Entry b is the
  // largest score before block b.
  T maxima[kBlocksPerSplit + 1] = {kHidden<T>};
  for (int64_t block = 0, start = 0; block < blocks; ++block, start += kKeysPerBlock) {
    maxima[block + 1] = maxima[block];
    if (!split->seen_blocks[block]) continue;
    T tanhs[kKeysPerBlock];
    T* const scores = row + start;
    scoring.score_block(scores, terms ? terms + start : nullptr, tanhs);
    if (const int used = keys - start; used < kKeysPerBlock) {
      for_each_key([&](int key) { scores[key] = key < used ? scores[key] : kHidden<T>; });
    }
    maxima[block + 1] = larger(maxima[block], largest_in_block(scores));
  }

  // A last block with at most this many keys computes no more exponentials than that.
  constexpr int kShortBlock = 16;
  T row_sum = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    T* const weights = row + block * kKeysPerBlock;
    split->rescales[block] = 1;
    if (!split->seen_blocks[block]) {
      for_each_key([&](int key) { weights[key] = 0; });
      continue;
    }
    const T earlier_max = maxima[block], shift = shift_for(maxima[block + 1]);
    // In the first block, the sums are still zero and need no rescaling.
    if (block > 0) split->rescales[block] = exp_of(earlier_max - shift);
    const auto weigh = [&](int key) { weights[key] = exp_of(weights[key] - shift); };
    if (keys - block * kKeysPerBlock > kShortBlock) {
      for_each_key(weigh);
    } else {
      for_each_in_block<kShortBlock>(weigh);
      for_each_in_block<kKeysPerBlock - kShortBlock>([&](int i) { weights[kShortBlock + i] = 0; });
    }
    row_sum = row_sum * split->rescales[block] + sum_of_block(weights);
    dropout.drop_in_block(weights, split->keys.first + block * kKeysPerBlock);
  }
  *softmax = {maxima[blocks], row_sum};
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

}  // namespace redux::cpu
