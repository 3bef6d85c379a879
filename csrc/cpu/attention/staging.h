// Copies queries, keys and values into a thread's own matrices, from which the products read them.
// The copy widens 16-bit floats, and hides the tensor's strides and pages from the products. T is
// the dtype of the arithmetic, which is float or double.
#pragma once

#include <new>

#include "cpu/attention/visibility.h"
#include "cpu/matrices/matrices.h"
#include "cpu/scratch.h"

namespace redux::cpu {

// A row-major matrix that owns its memory, which starts uninitialized.
template <class T>
class Matrix {
 public:
  // Rows that are a power of two apart would compete for a few cache sets, so the pitch (the row
  // stride) is an odd multiple of 16. This throws std::bad_alloc if there is no memory.
  Matrix(int64_t rows, int64_t columns)
      : columns(columns),
        padded_columns(round_up(columns, kLanes)),
        pitch(round_up(columns, 16) | 16),
        data_(allocate<T>(rows * pitch)) {
    if (!data_) throw std::bad_alloc();
  }

  T* operator[](int64_t row) const { return &data_[row * pitch]; }

  // Returns the part of the matrix whose first element is at this row and column.
  View from(int64_t row, int64_t column = 0) const { return view_of((*this)[row] + column, pitch); }

  void clear(Range rows) { std::fill_n((*this)[rows.first], rows.size() * pitch, T(0)); }

  const int64_t columns;
  const int64_t padded_columns;  // The columns that `multiply` computes, in whole vectors.
  const int64_t pitch;

 private:
  Allocation<T> data_;
};

// Copies the `count` rows at these addresses into the rows of `target`, and pads them with zeros.
template <class T>
void stage_rows(const void* const* addresses, Scalar element, int64_t count, Matrix<T>& target);

// Copies some rows of a tensor into the rows of `target`, and pads them with zeros. It takes at
// most kKeysPerBlock. Rows after them and before `end` may be fetched into the cache for later.
template <class T>
void stage_block(const Rows& source, Range rows, int64_t end, Matrix<T>& target);

// Like `stage_block`, but each row of `size` elements becomes a column of `target`. The last one is
// repeated up to a multiple of kLanes columns.
template <class T>
void stage_block_transposed(const Rows& source, Range rows, int64_t end, int64_t size,
                            Matrix<T>& target);

// Writes `values * factor` to a row of a tensor, and overwrites `values`. It adds 0, which turns
// -0.0 into +0.0. The sign of a zero could otherwise depend on how many hidden keys were skipped.
template <class T>
void store_scaled(T* values, int64_t size, T factor, const Rows& target, int64_t row) {
  if (size == 0) return;
  REDUX_UNROLL
  for (int64_t i = 0; i < size; ++i) values[i] = values[i] * factor + 0;
  store_floats(values, target.element, size, target.address_of(row));
}

}  // namespace redux::cpu
