// The parameters of the scatters' kernels, which torch_reduce_ops/_operators/groups/scatter/ packs.
//
// A scatter combines values into a target along one dim. An entry is one element of the index, and
// its destination is the position along that dim of the target that it names. The other dims are
// lines, each of which has an index of its own, or slices, which share theirs.
#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

// One dim, or several that have been merged. Strides count elements.
struct Axis {
  int64_t size, index_stride, values_stride, target_stride;
};

struct Scatter {
  Scalar element, index_element;
  Combine combine;  // kAdd or kMultiply.
  int64_t averages;
  int64_t include_self;  // Whether the target's old value counts, where an entry names it.
  int64_t wraps;         // Whether a negative index counts from the end.
  double scale;          // Each value is multiplied by this first.
  int64_t destinations;  // The target's size in the dim that is scattered along.
  // The `target_stride` of `entries` leads from one destination to the next.
  Axis outer_lines, inner_lines, entries, outer_slices, inner_slices;
};

// scatter.cpp explains each of these.
enum class Method : int64_t { kSharedSort, kOpenTrees, kCountingSort, kRadixSort };

struct ScatterParams {
  Scatter scatter;
  Method method;
};

struct LastWritesParams {
  Scalar index_element;
  Lines lines;  // The index's.
  int64_t destinations;
};

}  // namespace redux::cpu
