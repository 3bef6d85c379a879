// The parameters of the scatters' kernels, which torch_reduce_ops/_operators/groups/scatter/ packs.
//
// A scatter combines values into a target along one dim. An entry is one element of the index, and
// its destination is the position along that dim of the target that it names. The other dims are of
// two sorts. Along some, the index varies, and each position in those dims is a line. Along the
// others, the index is shared, and each position in those is a slice. For 2-D tensors:
//
//   target.scatter_add_(1, index, values)   Each row is a line. There is one slice.
//   target.index_add_(0, index, values)     There is one line. Each column is a slice.
#pragma once

#include "cpu/lines.h"

namespace redux::cpu {

// One dim, or several that have been merged, with its stride in each of the three tensors. Strides
// count elements.
struct Axis {
  int64_t size, index_stride, values_stride, target_stride;
};

// A scatter's arithmetic and layout. None of its tensors is empty. The flags are 0 or 1.
struct Scatter {
  Scalar element, index_element;  // The dtype of the target and values, and that of the index.
  Combine combine;                // kAdd or kMultiply.
  int64_t averages;      // Whether each total is divided by its number of terms, to give a mean.
  int64_t include_self;  // Whether the target's old value counts, where an entry names it.
  int64_t wraps;         // Whether a negative index counts from the end.
  double scale;          // Each value is multiplied by this first.
  int64_t destinations;  // The target's size in the dim that is scattered along.
  // The lines and the slices each span up to two dims, and an unused axis has size 1. `entries` is
  // the dim that is scattered along. Its size is the number of entries per line, and its
  // `target_stride` leads from one destination to the next.
  Axis outer_lines, inner_lines, entries, outer_slices, inner_slices;
};

// How the values of each destination are brought together. scatter.cpp explains each method.
enum class Method : int64_t { kSharedSort, kOpenTrees, kCountingSort, kRadixSort };

struct ScatterParams {
  Scatter scatter;
  Method method;
};

// The parameters of `last_writes`, which finds for each entry the last entry of its line with the
// same destination. That entry's value is the one that a plain, overwriting scatter keeps.
struct LastWritesParams {
  Scalar index_element;  // The index's dtype: int32 or int64.
  Lines lines;           // The index's sizes and strides. It is not empty.
  int64_t destinations;
};

}  // namespace redux::cpu
