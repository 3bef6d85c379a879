// Copies a block between any two layouts, converting to or from float32.
#include <algorithm>

#include "cpu/matrices/matrices.h"

namespace redux::cpu {
namespace {

template <class From, class To>
void copy_singly(View from, View to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    const From* source = static_cast<const From*>(from.from(row, 0).data);
    To* target = static_cast<To*>(to.from(row, 0).data);
    for (int64_t i = 0; i < columns; ++i) {
      target[i * to.column_stride] = converted<To>(source[i * from.column_stride]);
    }
  }
}

void copy_singly(View from, View to, int64_t rows, int64_t columns) {
  if (columns < rows) return copy_singly(from.transposed(), to.transposed(), columns, rows);
  const auto loop = from.dtype == Scalar::kF64    ? copy_singly<double, double>
                    : from.dtype == Scalar::kF16  ? copy_singly<Half, float>
                    : from.dtype == Scalar::kBF16 ? copy_singly<BFloat16, float>
                    : to.dtype == Scalar::kF16    ? copy_singly<float, Half>
                    : to.dtype == Scalar::kBF16   ? copy_singly<float, BFloat16>
                                                  : copy_singly<float, float>;
  loop(from, to, rows, columns);
}

// The rows of both are contiguous.
void copy_rows(View from, View to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    void *source = from.from(row, 0).data, *target = to.from(row, 0).data;
    if (from.dtype == to.dtype) {
      std::memcpy(target, source, columns * size_of(to.dtype));
    } else if (to.dtype == Scalar::kF32) {
      load_floats(source, from.dtype, columns, static_cast<float*>(target));
    } else {
      store_floats(static_cast<float*>(source), to.dtype, columns, target);
    }
  }
}

#if defined(__x86_64__)
// Of floats, in squares of eight. The columns of `from` and the rows of `to` are contiguous.
__attribute__((target("avx2"))) void transpose_squares(View from, View to, int64_t rows,
                                                       int64_t columns) {
  for (int64_t column = 0; column < columns; column += 8) {
    const float* source = static_cast<const float*>(from.from(0, column).data);
    float* target = static_cast<float*>(to.from(0, column).data);
    for (int64_t row = 0; row < rows; row += 4) {
      __m256 v[4];
      for (int i = 0; i < 4; ++i) {
        const float* low = source + i * from.column_stride + row;
        v[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)),
                                    _mm_loadu_ps(low + 4 * from.column_stride), 1);
      }
      // Each round interleaves the first two vectors with the last two.
      for (int round = 0; round < 2; ++round) {
        const __m256 a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = _mm256_unpacklo_ps(a, c), v[1] = _mm256_unpackhi_ps(a, c);
        v[2] = _mm256_unpacklo_ps(b, d), v[3] = _mm256_unpackhi_ps(b, d);
      }
      for (int i = 0; i < 4; ++i) _mm256_storeu_ps(target + (row + i) * to.row_stride, v[i]);
    }
  }
}

// 16-bit floats pass through a patch of float32, which stays in the cache.
void transpose(View from, View to, int64_t rows, int64_t columns) {
  if (from.dtype == to.dtype) return transpose_squares(from, to, rows, columns);
  constexpr int64_t kSide = 64;
  alignas(64) float floats[kSide * kSide];
  const View patch = view_of(floats, kSide);
  for (int64_t column = 0; column < columns; column += kSide) {
    for (int64_t row = 0; row < rows; row += kSide) {
      const int64_t height = std::min(kSide, rows - row), width = std::min(kSide, columns - column);
      if (to.dtype == Scalar::kF32) {
        copy_rows(from.from(row, column).transposed(), patch, width, height);
        transpose_squares(patch.transposed(), to.from(row, column), height, width);
      } else {
        transpose_squares(from.from(row, column), patch, height, width);
        copy_rows(patch, to.from(row, column), height, width);
      }
    }
  }
}
#endif

}  // namespace

void copy(View from, View to, int64_t rows, int64_t columns) {
  if (rows == 0 || columns == 0) return;
  if (to.row_stride == 1 && (to.column_stride != 1 || rows > columns)) {
    from = from.transposed(), to = to.transposed(), std::swap(rows, columns);
  }
  if (to.column_stride == 1 && columns >= 8) {
    if (from.column_stride == 1) return copy_rows(from, to, rows, columns);
#if defined(__x86_64__)
    if (from.row_stride == 1 && from.dtype != Scalar::kF64 && rows >= 8 && has_avx2()) {
      const int64_t height = rows / 8 * 8, width = columns / 8 * 8;
      transpose(from, to, height, width);
      copy(from.from(0, width), to.from(0, width), height, columns - width);
      return copy(from.from(height, 0), to.from(height, 0), rows - height, columns);
    }
#endif
  }
  copy_singly(from, to, rows, columns);
}

}  // namespace redux::cpu
