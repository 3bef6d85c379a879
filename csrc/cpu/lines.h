// The layout in which groups, scans and scatters see a tensor, and how threads share it.
#pragma once

#include "common/recipe.h"

namespace redux::cpu {

// A tensor seen with the shape (outer, length, inner), where the operator works along the middle
// dim. A line is tensor[o, :, i], and a row is tensor[o, position, :], so a row has one element
// from each of `inner` lines. For example, a contiguous (2, 5, 3) tensor has 6 lines of 5 elements,
// with a `stride` of 3.
//
// Strides count elements. torch_reduce_ops/_core/lines.py mirrors this struct.
struct Lines {
  int64_t outer, length, inner, outer_stride, stride, inner_stride;
};

// A band is `width` neighbouring lines that are processed together: tensor[outer, :, inner : inner
// + width].
struct Band {
  int64_t outer, inner, width;

  // Returns the offset of the band's first element in any tensor that `lines` describes, whether
  // that tensor is read or written.
  int64_t input_offset(const Lines& lines) const {
    return outer * lines.outer_stride + inner * lines.inner_stride;
  }

  // Returns the offset of the band's first element in a contiguous result of the shape
  // (lines.outer, out_length, lines.inner).
  int64_t out_offset(const Lines& lines, int64_t out_length) const {
    return outer * out_length * lines.inner + inner;
  }
};

// Cuts all the lines into `count` bands of at most `max_width` lines, with `per_row` bands for each
// outer index. For example, with `lines.inner` = 10 and `max_width` = 4, those bands have 4, 4 and
// 2 lines. With `max_width` = 1, band n is simply line n. `lines.inner` must not be 0.
class Bands {
 public:
  Bands(const Lines& lines, int64_t max_width)
      : per_row(ceil_div(lines.inner, max_width)),
        width(ceil_div(lines.inner, per_row)),
        count(lines.outer * per_row),
        inner_(lines.inner) {}

  Band operator[](int64_t index) const {
    const int64_t first = index % per_row * width;
    return {index / per_row, first, smaller(width, inner_ - first)};
  }

  const int64_t per_row, width, count;  // The last band of a row may be narrower than `width`.

 private:
  const int64_t inner_;
};

}  // namespace redux::cpu
