// A tensor as lines along one dim, one for each (outer, inner). Strides count elements.
#pragma once

#include "common/recipe.h"

namespace redux::cpu {

struct Lines {
  int64_t outer, length, inner, outer_stride, stride, inner_stride;
};

// Lines that lie side by side and are taken together.
struct Band {
  int64_t outer, inner, width;

  int64_t input_offset(const Lines& l) const {
    return outer * l.outer_stride + inner * l.inner_stride;
  }
  // In a contiguous result whose lines have this length.
  int64_t out_offset(const Lines& l, int64_t length) const {
    return outer * length * l.inner + inner;
  }
};

class Bands {
 public:
  Bands(const Lines& lines, int64_t widest)
      : across(ceil_div(lines.inner, widest)),
        width(ceil_div(lines.inner, across)),
        count(lines.outer * across),
        inner_(lines.inner) {}

  Band operator[](int64_t i) const {
    return {i / across, i % across * width, smaller(width, inner_ - i % across * width)};
  }

  const int64_t across, width, count;

 private:
  const int64_t inner_;
};

}  // namespace redux::cpu
