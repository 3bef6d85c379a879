// Describes the work that the CPU and CUDA row kernels are given, which is called their problem. A
// row is a set of elements that are reduced together, and a formula is the operator that is applied
// to each row, such as softmax. The first three types must match those in
// _operators/rows/problem.py, which packs them.
#pragma once

#include "common/basics.h"

namespace redux::rows {

enum class Formula : int64_t {
  kSoftmax,
  kLogSoftmax,
  kLogsumexp,
  kCrossEntropy,
  kVar,
  kStd,
  kRmsNorm,
  kLayerNorm,
  kGroupNorm,  // A layer norm whose parameters have one number for each channel of a row.
};

// What becomes of cross-entropy's losses. With kSum or kMean, `out` is a single number.
enum class Reduction : int64_t { kNone, kSum, kMean };

// A formula, forward or backward, over `count` rows of `length` elements.
struct Rows {
  Formula formula;
  int64_t backward;  // A flag: whether this is the backward pass.
  // These four are dtypes: of both `input` and `grad`, of `out`, and of the two parameters.
  Scalar element, result, weight, bias;
  int64_t count, length;
  int64_t input_stride, grad_stride;  // In elements, from one row to the next.
  double eps_or_divisor;              // A norm's eps, or what a variance divides its squares by.
  int64_t ignore_index;               // Cross-entropy ignores the rows that have this target.
  // If this is over 1, the rows are the columns of contiguous (count / inner, length, inner)
  // tensors, and the strides are not used.
  int64_t inner;
  int64_t parameter_grads;  // How many of a norm's parameters get a gradient: none, or all.
  // Unused. The CUDA kernels were measured with their parameters at these offsets, and ptxas
  // schedules them differently at others.
  int64_t padding[7];
  Reduction reduction;
  // For a group norm, row i is group `i % groups`, and has `channels` channels of equal length.
  int64_t groups, channels;
};

// A problem's tensors, in the order in which every row launcher is given them. One that is not
// used is null. All but `input` and `grad` are contiguous. `Real` is the type of the arithmetic.
template <class Real>
struct Buffers {
  const void* input;     // In a softmax's backward pass, this is the forward result.
  const void* grad;      // The gradient of a result that has the input's shape.
  const Real* row_grad;  // The gradient of a result that has one number for each row.
  const void *weight, *bias;
  const int64_t* target;
  void* out;
  Real* parameter_grads;  // The weight's gradient, followed by any bias's.

  explicit Buffers(void* const* addresses)
      : input(addresses[0]),
        grad(addresses[1]),
        row_grad(static_cast<Real*>(addresses[2])),
        weight(addresses[3]),
        bias(addresses[4]),
        target(static_cast<int64_t*>(addresses[5])),
        out(addresses[6]),
        parameter_grads(static_cast<Real*>(addresses[7])) {}
};

}  // namespace redux::rows
