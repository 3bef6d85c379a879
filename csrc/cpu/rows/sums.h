// Sums of floats in memory: along one row, and down many rows for the gradients of a norm's
// parameters. A block is the kBlock (32) elements that a vectorized loop takes at a time.
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum.
#pragma once

#include "common/combiners.h"
#include "cpu/blocks.h"
#include "cpu/parallel.h"
#include "cpu/reduce/eights.h"

namespace redux::cpu {

constexpr int kTreePadding = 2 * kBlock;

// Returns the sum of `count` values as one binary tree, which it builds level by level. `count`
// must be at least 1. It overwrites the values, and the memory after them up to a multiple of
// kTreePadding values, which the caller must own.
template <class Real>
REDUX_INLINE Real tree_sum(Real* values, int count) {
  if constexpr (Lanewise<Add<Real>>::kExists) {  // Vector shuffles make three levels at a time.
    while (count > kBlock) {
      const int padded_count = (count + kTreePadding - 1) & -kTreePadding;
      std::fill(values + count, values + padded_count, Real(0));
      count = padded_count / 8;
      combine_eights<Add<Real>>(reinterpret_cast<char*>(values), count,
                                reinterpret_cast<char*>(values));
    }
  }
  // Zeros fill the last block. Each level then adds neighbours, and halves the blocks.
  constexpr int kHalf = kBlock / 2;
  Real* const last = values + (count & -kBlock);
  if (const int in_last = count % kBlock) {
    for_each_in_block([&](int i) {
      last[i] = same_bits<Real>(same_bits<Bits<Real>>(last[i]) & -Bits<Real>(i < in_last));
    });
  }
  for (int blocks = padded(count) / kBlock;; blocks = (blocks + 1) / 2) {
    for (Real *to = values, *from = values; from < values + blocks * kBlock;
         to += kHalf, from += kBlock) {
      for_each_in_block<kHalf>([&](int i) { to[i] = from[2 * i] + from[2 * i + 1]; });
    }
    if (blocks == 1) return combine_subtree<Add<Real>, kHalf>(values);
    if (blocks % 2) std::fill_n(values + blocks * kHalf, kHalf, Real(0));
  }
}

// Adds one row to another. Here and below, `width` is a whole number of blocks.
template <class Real>
REDUX_INLINE void add_row(const Real* from, Real* to, int64_t width) {
  for (int64_t start = 0; start < width; start += kBlock)
    for_each_in_block([&](int i) { to[start + i] += from[start + i]; });
}

// Adds up rows of `width` values elementwise, as a binary tree, while they arrive one by one. It
// works like a binary counter: bit k of `count` says that level k holds the sum of 2^k rows. After
// six rows (0b110), level 2 holds the sum of rows 0 to 3, and level 1 that of rows 4 and 5.
template <class Real>
struct RowStack {
  Real* levels;
  int64_t width, count;

  // Returns how many levels so many rows need. `rows` must be at least 1.
  static int levels_for(int64_t rows) { return 64 - __builtin_clzll(rows); }

  // Returns where the caller must put the next row, before `push`: in the lowest empty level.
  REDUX_INLINE Real* next() const { return levels + __builtin_ctzll(~count) * width; }

  // Accepts the row that the caller has written to `next()`, and adds all the lower levels to it.
  REDUX_INLINE void push() {
    Real* const top = next();
    for (const Real* level = levels; level < top; level += width) add_row(level, top, width);
    ++count;
  }

  // Writes the sum of all the rows to `total`, and leaves the stack empty.
  REDUX_INLINE void drain(Real* total) {
    std::fill_n(total, width, Real(0));
    for (const Real* level = levels; count > 0; count /= 2, level += width) {
      if (count % 2) add_row(level, total, width);
    }
  }
};

// Adds up a (count, width) matrix into its first row. Each row holds the sums of one subtree, and
// all those subtrees have the same size. `per_chunk` of them, which is a power of two, make a
// chunk. Threads share the columns. Returns null or an error message.
template <class Real>
const char* sum_subtrees(Real* subtrees, int64_t count, int64_t width, int64_t per_chunk) {
  return parallel_for(width / kBlock, count * kBlock, [=](int64_t begin, int64_t end) {
    Real* const first = subtrees + begin * kBlock;
    const auto add = [=](int64_t from, int64_t to) {
      add_row(first + from * width, first + to * width, (end - begin) * kBlock);
    };
    for (int64_t gap = 1; gap < per_chunk; gap *= 2) {
      for (int64_t row = 0; row + gap < count; row += 2 * gap) add(row + gap, row);
    }
    for (int64_t row = per_chunk; row < count; row += per_chunk) add(row, 0);
  });
}

}  // namespace redux::cpu
