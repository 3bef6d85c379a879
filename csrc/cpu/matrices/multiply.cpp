// The innermost loops of a matrix product. Each lane holds one result, so a vector's width changes
// no bit.
#include <cmath>
#include <cstring>

#include "cpu/matrices/matrices.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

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

template <class T>
struct Block {
  const T *left, *right;
  T* sums;
  int64_t left_row, left_step, right_step, sums_row, rows, columns, depth;
  bool carry;
};

// The sums stay in registers.
template <int kBytes, int kVectors, int kRows, class T>
REDUX_INLINE void multiply_tile(const Block<T>& b, int64_t row, int64_t column) {
  using Vector = typename VectorOf<T, kBytes>::type;
  constexpr int kWidth = kBytes / sizeof(T);
  const T *left = b.left + row * b.left_row, *right = b.right + column;
  T* const held = b.sums + row * b.sums_row + column;
  Vector sums[kRows * kVectors] = {};
  const auto place = [&](int i) {
    return held + i / kVectors * b.sums_row + i % kVectors * kWidth;
  };
  if (b.carry) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) std::memcpy(&sums[i], place(i), kBytes);
  }
  for (int64_t k = 0; k < b.depth; ++k, left += b.left_step, right += b.right_step) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector vector;
      std::memcpy(&vector, right + i % kVectors * kWidth, kBytes);
      add_product(left[i / kVectors * b.left_row], vector, sums[i]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) std::memcpy(place(i), &sums[i], kBytes);
}

// Takes as many whole tiles of columns as there are, and returns the column after them.
template <int kBytes, int kVectors, int kRows, class T>
REDUX_INLINE int64_t multiply_columns(const Block<T>& b, int64_t column) {
  constexpr int kWidth = kVectors * kBytes / sizeof(T);
  for (; column + kWidth <= b.columns; column += kWidth) {
    int64_t row = 0;
    for (; row + kRows <= b.rows; row += kRows)
      multiply_tile<kBytes, kVectors, kRows>(b, row, column);
    for (; row + 2 <= b.rows; row += 2) multiply_tile<kBytes, kVectors, 2>(b, row, column);
    if (row < b.rows) multiply_tile<kBytes, kVectors, 1>(b, row, column);
  }
  return column;
}

// A tile's sums fill three quarters of the registers. A narrow one has eight, to hide their
// latency.
template <int kBytes, class T>
REDUX_INLINE void multiply_block(Block<T> b) {
  if constexpr (kBytes == 64) {
    const int64_t column = multiply_columns<64, 2, 8>(b, multiply_columns<64, 4, 6>(b, 0));
    multiply_columns<32, 1, 8>(b, multiply_columns<64, 1, 8>(b, column));
  } else if constexpr (kBytes == 32) {
    multiply_columns<32, 1, 8>(b, multiply_columns<32, 2, 6>(b, 0));
  } else {
    multiply_columns<16, 2, 6>(b, 0);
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
              bool carry) {
  static const auto loop = fastest_loop<T>();
  loop({static_cast<T*>(left.data), static_cast<T*>(right.data), static_cast<T*>(sums.data),
        left.row_stride, left.column_stride, right.row_stride, sums.row_stride, rows, columns,
        depth, carry});
}

template void multiply<float>(View, View, View, int64_t, int64_t, int64_t, bool);
template void multiply<double>(View, View, View, int64_t, int64_t, int64_t, bool);

}  // namespace redux::cpu
