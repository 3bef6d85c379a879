// The layout in which groups, scans and scatters see a tensor, and how threads share it.
#pragma once

#include "common/recipe.h"

namespace redux::cpu {

// A tensor of shape (outer, length, inner), in which an operator works along the middle dim. A line
// is tensor[o, :, i], and a row is tensor[o, position, :]. Strides count elements.
// torch_reduce_ops/_core/lines.py mirrors this.
struct Lines {
  int64_t outer, length, inner, outer_stride, stride, inner_stride;
};

// A band is `width` neighbouring lines that are worked on together. Its first is (outer, inner).
struct Band {
  int64_t outer, inner, width;

  // Returns the offset of the band's first element in the tensor that `lines` describes.
  int64_t input_offset(const Lines& lines) const {
    return outer * lines.outer_stride + inner * lines.inner_stride;
  }

  // Returns the same for a contiguous result, whose lines have `out_length` elements.
  int64_t out_offset(const Lines& lines, int64_t out_length) const {
    return outer * out_length * lines.inner + inner;
  }
};

// Cuts all the lines into `count` bands of about equal width. `lines.inner` must not be 0.
class Bands {
 public:
  Bands(const Lines& lines, int64_t widest)
      : per_row(ceil_div(lines.inner, widest)),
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
