// The one argument of every reduction kernel. Its methods do what all families share: finding a
// block's task, addressing a row, and storing a result or a partial.
//
// Terms:
// - A row is all the elements that are reduced to one result.
// - A family is the kernel for one sort of layout, such as short rows or columns.
// - A split is the part of a long row that one block reduces, and a partial is its total. A fold is
//   the launch that combines each row's partials.
// - `R` is the reducer (common/reducers.h), which defines the operation. It is ordered if its bits
//   depend on the order of combining, as for a sum of floats.
#pragma once

#include "cuda/collectives/warp.cuh"
#include "cuda/memory/staging.cuh"
#include "cuda/reduce/params.h"
#include "cuda/reduce/wordwise.cuh"

namespace redux::cuda {

// The work of one block: one split of one group of neighbouring rows. Each family decides how many
// rows make a group.
struct Task {
  int64_t group, split;
};

struct ReduceArgs : ReduceParams {
  const char* input;
  void* out;
  void* partials;  // An array [row][split] of the reducer's accumulators.

  REDUX_DEVICE Reader reader() const { return {input, span_bytes, int(evict_first) != 0}; }

  REDUX_DEVICE Bounds bounds() const { return {input, span_bytes}; }

  REDUX_DEVICE bool is_split() const { return splits.count > 1; }

  // Returns the task with this index, which is usually a block's index. If rows are split, the
  // index must be below 2^32.
  REDUX_DEVICE Task task(int64_t index) const {
    if (!is_split()) return {index, /*split=*/0};
    const auto division = divide(uint32_t(index), splits.fast_count);
    const uint32_t slow = division.quotient, fast = division.remainder;
    return int(splits.rows_first) ? Task{fast, slow} : Task{slow, fast};
  }

  // Returns the number of elements in a split. A row's last split may be shorter than the others.
  REDUX_DEVICE int split_length(int64_t split) const {
    return smaller(splits.length, splits.padded_row_length - split * splits.length);
  }

  template <class Element>
  REDUX_DEVICE const char* row_address(int64_t row) const {
    return input + offset_of(row, geometry.inner_stride, outer_jump) * sizeof(Element);
  }

  // Returns a function from `i` to `row_address(first + i)`. It is cheaper for a block that takes
  // many neighbouring rows.
  template <class Element>
  REDUX_DEVICE auto rows_from(int64_t first) const {
    const int64_t stride = geometry.inner_stride * sizeof(Element);
    return [=, base = input + first * stride](uint32_t i) {
      const char* address = base + i * stride;
      if (outer_jump != 0) {
        address += divide(first + i, inner).quotient * outer_jump * sizeof(Element);
      }
      return address;
    };
  }

  // Rounds a row's total and writes it to `out[row]`. This is valid only if `stores_plainly` is
  // set.
  template <class R>
  REDUX_DEVICE void store_plainly(int64_t row, typename R::Acc total) const {
    using Result = typename R::Result;
    static_cast<Result*>(out)[row] = Result(R::finish(total, Finish::kNone, /*length=*/0));
  }

  // Finishes a row's total, and stores it as the row's result.
  template <class R>
  REDUX_DEVICE void store_result(int64_t row, typename R::Acc total) const {
    if (int(stores_plainly)) return store_plainly<R>(row, total);
    const int64_t offset = offset_of(row, geometry.out_inner_stride, out_outer_jump);
    R::store(out, offset, total, recipe, geometry.length);
  }

  // Stores a split's total as a partial, or as the result if the row has no other split.
  template <class R>
  REDUX_DEVICE void store_split(int64_t row, int64_t split, typename R::Acc total) const {
    if (int(stores_plainly)) {
      store_plainly<R>(row, total);
    } else if (is_split()) {
      auto* partial = static_cast<typename R::Acc*>(partials) + row * splits.count + split;
      if constexpr (R::kOrdered) {
        store_relaxed(partial, total);  // `concurrent_fold` may be polling it.
      } else {
        *partial = total;
      }
    } else {
      store_result<R>(row, total);
    }
  }

 private:
  // Returns a row's offset in the input or in `out`. It divides only if the kept dims do not merge
  // into one.
  REDUX_DEVICE int64_t offset_of(int64_t row, int64_t stride, int64_t jump) const {
    int64_t offset = row * stride;
    if (jump != 0) offset += divide(row, inner).quotient * jump;
    return offset;
  }
};

// The argument of a kernel whose family has parameters of its own.
template <class Family>
struct FamilyArgs : ReduceArgs {
  Family family;
};

}  // namespace redux::cuda
