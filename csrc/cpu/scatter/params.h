// torch_reduce_ops/_operators/groups/scatter/ explains entries, places, lines and slices.
#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

struct Axis {
  int64_t size, index_stride, values_stride, target_stride;
};

struct Scatter {
  Scalar element, index_element;
  Combine combine;
  int64_t averages, include_self, wraps;
  double scale;
  int64_t places;
  Axis entries, outer_lines, inner_lines, outer_slices, inner_slices;
};

struct ScatterParams {
  Scatter scatter;
};

struct LastWritesParams {
  Scalar index_element;
  Lines lines;
  int64_t places;
};

}  // namespace redux::cpu
