// The fixed order over floats in memory: along one row, and down many.
#pragma once

#include "common/combiners.h"
#include "cpu/blocks.h"
#include "cpu/parallel.h"
#include "cpu/reduce/eights.h"

namespace redux::cpu {

constexpr int kTreeStep = 2 * kBlock;

// The tree over `count` values. It overwrites them, and more up to a multiple of kTreeStep.
template <class Real>
REDUX_INLINE Real tree(Real* values, int count) {
  if constexpr (Lanewise<Add<Real>>::kExists) {
    while (count > kBlock) {
      const int whole = (count + kTreeStep - 1) & -kTreeStep;
      std::fill(values + count, values + whole, Real(0));
      count = whole / 8;
      combine_eights<Add<Real>>(reinterpret_cast<char*>(values), count,
                                reinterpret_cast<char*>(values));
    }
  }
  constexpr int kHalf = kBlock / 2;
  Real* const last = values + (count & -kBlock);
  if (const int rest = count % kBlock) {
    for_each_in_block([&](int i) {
      last[i] = same_bits<Real>(same_bits<Bits<Real>>(last[i]) & -Bits<Real>(i < rest));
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

// Here and below, rows are padded to whole blocks.
template <class Real>
REDUX_INLINE void add_row(const Real* from, Real* to, int64_t width) {
  for (int64_t at = 0; at < width; at += kBlock)
    for_each_in_block([&](int i) { to[at + i] += from[at + i]; });
}

// The tree down rows that arrive one by one. Bit k of their count says that level k holds a
// subtree.
template <class Real>
struct RowStack {
  Real* levels;
  int64_t width, count;

  static int levels_for(int64_t rows) { return 64 - __builtin_clzll(rows); }

  // Where the caller puts the next row, before `push`.
  REDUX_INLINE Real* next() const { return levels + __builtin_ctzll(~count) * width; }

  REDUX_INLINE void push() {
    Real* const top = next();
    for (const Real* level = levels; level < top; level += width) add_row(level, top, width);
    ++count;
  }

  REDUX_INLINE void drain(Real* total) {
    std::fill_n(total, width, Real(0));
    for (const Real* level = levels; count > 0; count /= 2, level += width) {
      if (count % 2) add_row(level, total, width);
    }
  }
};

// Sums equal subtrees of a column, of which `per_chunk` make a chunk, into the first.
template <class Real>
const char* sum_subtrees(Real* subtrees, int64_t count, int64_t width, int64_t per_chunk) {
  return parallel_for(width / kBlock, count * kBlock, [=](int64_t begin, int64_t end) {
    Real* const first = subtrees + begin * kBlock;
    const auto add = [=](int64_t from, int64_t to) {
      add_row(first + from * width, first + to * width, (end - begin) * kBlock);
    };
    for (int64_t step = 1; step < per_chunk; step *= 2) {
      for (int64_t at = 0; at + step < count; at += 2 * step) add(at + step, at);
    }
    for (int64_t at = per_chunk; at < count; at += per_chunk) add(at, 0);
  });
}

}  // namespace redux::cpu
