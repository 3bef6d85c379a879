// Implements `multiply` (matrices.h), the innermost loops of a matrix product. The result is cut
// into tiles whose sums fit in the vector registers. Each lane of a vector accumulates one result
// by itself, so the results are bitwise the same for every vector width.
#include <cmath>
#include <cstring>

#include "cpu/matrices/matrices.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

// Adds `factor * vector` to `sum`, with one rounding. x86 has an overload for each width below.
template <class T, class Vector>
inline void add_product(T factor, const Vector& vector, Vector& sum) {
  for (size_t i = 0; i < sizeof(Vector) / sizeof(T); ++i) {
    sum[i] = std::fma(factor, vector[i], sum[i]);
  }
}

#if defined(__x86_64__)
#define REDUX_ADD_PRODUCT(instructions, T, bits, suffix)                                       \
  __attribute__((target(instructions))) inline void add_product(                               \
      T factor, const VectorOf<T, bits / 8>::type& vector, VectorOf<T, bits / 8>::type& sum) { \
    sum = _mm##bits##_fmadd_##suffix(_mm##bits##_set1_##suffix(factor), vector, sum);          \
  }
REDUX_ADD_PRODUCT("avx2,fma", float, 256, ps)
REDUX_ADD_PRODUCT("avx2,fma", double, 256, pd)
REDUX_ADD_PRODUCT("avx512f", float, 512, ps)
REDUX_ADD_PRODUCT("avx512f", double, 512, pd)
#endif

// The arguments of `multiply`.
template <class T>
struct Block {
  const T *left, *right;
  T* sums;
  int64_t left_row_stride, left_column_stride, right_row_stride, sums_row_stride, rows, columns,
      depth;
  bool accumulate;
};

// Computes the tile at (row, column), which has kRows rows of kVectors vectors of kBytes each. Its
// sums stay in registers for all of `depth`. sums[i] is vector i % kVectors of row i / kVectors.
template <int kBytes, int kVectors, int kRows, class T>
REDUX_INLINE void multiply_tile(const Block<T>& block, int64_t row, int64_t column) {
  using Vector = typename VectorOf<T, kBytes>::type;
  constexpr int kWidth = kBytes / sizeof(T);
  const T *left = block.left + row * block.left_row_stride, *right = block.right + column;
  T* const corner = block.sums + row * block.sums_row_stride + column;
  Vector sums[kRows * kVectors] = {};
  const auto address_of = [&](int i) {
    return corner + i / kVectors * block.sums_row_stride + i % kVectors * kWidth;
  };
  if (block.accumulate) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) std::memcpy(&sums[i], address_of(i), kBytes);
  }
  for (int64_t k = 0; k < block.depth;
       ++k, left += block.left_column_stride, right += block.right_row_stride) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector vector;
      std::memcpy(&vector, right + i % kVectors * kWidth, kBytes);
      add_product(left[i / kVectors * block.left_row_stride], vector, sums[i]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) std::memcpy(address_of(i), &sums[i], kBytes);
}

// Computes the columns from `column` on, in strips that are kVectors vectors wide, for as long as a
// whole strip fits. Returns the first column that it has not computed.
template <int kBytes, int kVectors, int kRows, class T>
REDUX_INLINE int64_t multiply_columns(const Block<T>& block, int64_t column) {
  constexpr int kWidth = kVectors * kBytes / sizeof(T);
  for (; column + kWidth <= block.columns; column += kWidth) {
    int64_t row = 0;
    for (; row + kRows <= block.rows; row += kRows)
      multiply_tile<kBytes, kVectors, kRows>(block, row, column);
    if constexpr (kRows > 4) {
      for (; row + 4 <= block.rows; row += 4)
        multiply_tile<kBytes, kVectors, 4>(block, row, column);
    }
    if constexpr (kRows > 2) {
      for (; row + 2 <= block.rows; row += 2)
        multiply_tile<kBytes, kVectors, 2>(block, row, column);
    }
    if (kRows > 1 && row < block.rows) multiply_tile<kBytes, kVectors, 1>(block, row, column);
  }
  return column;
}

// Computes the whole product on a CPU whose vectors have kBytes. It starts with the widest tiles,
// and takes the remaining columns in narrower ones. The template arguments below are the bytes per
// vector, the vectors per row, and the rows. The widest tile's sums fill three quarters of the
// registers. A narrower tile has at least eight vectors of sums, to hide the latency of a
// multiply-add. For the same reason, a product with very few rows starts with wider tiles.
template <int kBytes, class T>
REDUX_INLINE void multiply_block(Block<T> block) {
  if constexpr (kBytes == 64) {
    int64_t column = multiply_columns<64, 4, 6>(block, /*column=*/0);
    column = multiply_columns<64, 2, 8>(block, column);
    column = multiply_columns<64, 1, 8>(block, column);
    multiply_columns<32, 1, 8>(block, column);
  } else if constexpr (kBytes == 32) {
    int64_t column = 0;
    if (block.rows == 1) column = multiply_columns<32, 8, 1>(block, column);
    if (block.rows <= 3) column = multiply_columns<32, 4, 2>(block, column);
    column = multiply_columns<32, 2, 6>(block, column);
    multiply_columns<32, 1, 8>(block, column);
  } else {
    multiply_columns<16, 2, 6>(block, /*column=*/0);
  }
}

template <class T>
auto fastest_loop() -> void (*)(Block<T>) {
#if defined(__x86_64__)
  if (has_avx512()) return avx512_loop<multiply_block<64, T>>;
  if (has_avx2()) return avx2_loop<multiply_block<32, T>>;
#endif
  return plain_loop<multiply_block<16, T>>;
}

}  // namespace

template <class T>
void multiply(View left, View right, View sums, int64_t rows, int64_t columns, int64_t depth,
              bool accumulate) {
  static const auto loop = fastest_loop<T>();
  loop({static_cast<T*>(left.data), static_cast<T*>(right.data), static_cast<T*>(sums.data),
        left.row_stride, left.column_stride, right.row_stride, sums.row_stride, rows, columns,
        depth, accumulate});
}

template void multiply<float>(View, View, View, int64_t, int64_t, int64_t, bool);
template void multiply<double>(View, View, View, int64_t, int64_t, int64_t, bool);

}  // namespace redux::cpu
