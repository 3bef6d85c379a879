// Implements `copy` (matrices.h), which copies a matrix and converts its dtype. It picks the
// fastest of three loops that the two layouts allow: whole rows, a transposition in vectors, or one
// element at a time.
#include <algorithm>

#include "cpu/matrices/matrices.h"

namespace redux::cpu {
namespace {

template <class Source, class Target>
void copy_elements(View source, View target, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    const Source* source_row = static_cast<const Source*>(source.from(row, 0).data);
    Target* target_row = static_cast<Target*>(target.from(row, 0).data);
    for (int64_t i = 0; i < columns; ++i) {
      target_row[i * target.column_stride] =
          converted<Target>(source_row[i * source.column_stride]);
    }
  }
}

// Copies one element at a time, with any strides. The inner loop runs along the longer side.
void copy_elements(View source, View target, int64_t rows, int64_t columns) {
  if (columns < rows) return copy_elements(source.transposed(), target.transposed(), columns, rows);
  const auto loop = source.dtype == Scalar::kF64    ? copy_elements<double, double>
                    : source.dtype == Scalar::kF16  ? copy_elements<Half, float>
                    : source.dtype == Scalar::kBF16 ? copy_elements<BFloat16, float>
                    : target.dtype == Scalar::kF16  ? copy_elements<float, Half>
                    : target.dtype == Scalar::kBF16 ? copy_elements<float, BFloat16>
                                                    : copy_elements<float, float>;
  loop(source, target, rows, columns);
}

// Copies between two matrices whose rows are contiguous.
void copy_rows(View source, View target, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    void *source_row = source.from(row, 0).data, *target_row = target.from(row, 0).data;
    if (source.dtype == target.dtype) {
      std::memcpy(target_row, source_row, columns * size_of(target.dtype));
    } else if (target.dtype == Scalar::kF32) {
      load_floats(source_row, source.dtype, columns, static_cast<float*>(target_row));
    } else {
      store_floats(static_cast<float*>(source_row), target.dtype, columns, target_row);
    }
  }
}

#if defined(__x86_64__)
// Copies floats from a source with contiguous columns to a target with contiguous rows. `rows` and
// `columns` must be multiples of eight.
__attribute__((target("avx2"))) void transpose_floats(View source, View target, int64_t rows,
                                                      int64_t columns) {
  for (int64_t column = 0; column < columns; column += 8) {
    const float* source_strip = static_cast<const float*>(source.from(0, column).data);
    float* target_strip = static_cast<float*>(target.from(0, column).data);
    for (int64_t row = 0; row < rows; row += 4) {
      // Vector i first holds four rows of columns i and i + 4, and then eight columns of row i.
      __m256 v[4];
      for (int i = 0; i < 4; ++i) {
        const float* low = source_strip + i * source.column_stride + row;
        v[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)),
                                    _mm_loadu_ps(low + 4 * source.column_stride), 1);
      }
      // Each round interleaves the first two vectors with the last two. In the lower 16 bytes, with
      // columns a to d and rows 0 to 3:
      //
      //   loaded    a0 a1 a2 a3 | b0 b1 b2 b3 | c0 c1 c2 c3 | d0 d1 d2 d3
      //   round 0   a0 c0 a1 c1 | a2 c2 a3 c3 | b0 d0 b1 d1 | b2 d2 b3 d3
      //   round 1   a0 b0 c0 d0 | a1 b1 c1 d1 | a2 b2 c2 d2 | a3 b3 c3 d3
      for (int round = 0; round < 2; ++round) {
        const __m256 a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = _mm256_unpacklo_ps(a, c), v[1] = _mm256_unpackhi_ps(a, c);
        v[2] = _mm256_unpacklo_ps(b, d), v[3] = _mm256_unpackhi_ps(b, d);
      }
      for (int i = 0; i < 4; ++i)
        _mm256_storeu_ps(target_strip + (row + i) * target.row_stride, v[i]);
    }
  }
}

// Like `transpose_floats`, but either the source or the target may hold 16-bit floats. The elements
// then pass through a square patch of float32, which stays in the cache.
void transpose(View source, View target, int64_t rows, int64_t columns) {
  if (source.dtype == target.dtype) return transpose_floats(source, target, rows, columns);
  constexpr int64_t kSide = 64;
  alignas(64) float floats[kSide * kSide];
  const View patch = view_of(floats, kSide);
  for (int64_t column = 0; column < columns; column += kSide) {
    for (int64_t row = 0; row < rows; row += kSide) {
      const int64_t height = std::min(kSide, rows - row), width = std::min(kSide, columns - column);
      if (target.dtype == Scalar::kF32) {
        copy_rows(source.from(row, column).transposed(), patch, width, height);
        transpose_floats(patch.transposed(), target.from(row, column), height, width);
      } else {
        transpose_floats(source.from(row, column), patch, height, width);
        copy_rows(patch, target.from(row, column), height, width);
      }
    }
  }
}
#endif

}  // namespace

void copy(View source, View target, int64_t rows, int64_t columns) {
  if (rows == 0 || columns == 0) return;
  // Transposing both views describes the same copy, and can make the target's rows contiguous and
  // long.
  if (target.row_stride == 1 && (target.column_stride != 1 || rows > columns)) {
    source = source.transposed(), target = target.transposed(), std::swap(rows, columns);
  }
  if (target.column_stride == 1 && columns >= 8) {
    if (source.column_stride == 1) return copy_rows(source, target, rows, columns);
#if defined(__x86_64__)
    if (source.row_stride == 1 && source.dtype != Scalar::kF64 && rows >= 8 && has_avx2()) {
      const int64_t height = rows / 8 * 8, width = columns / 8 * 8;
      transpose(source, target, height, width);
      // What is left is a strip on the right, and a strip at the bottom.
      copy(source.from(0, width), target.from(0, width), height, columns - width);
      return copy(source.from(height, 0), target.from(height, 0), rows - height, columns);
    }
#endif
  }
  copy_elements(source, target, rows, columns);
}

}  // namespace redux::cpu
