// A row operator, as Python describes it to the CPU and CUDA kernels.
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

// Of cross-entropy's losses. With one, `out` is a single number.
enum class Reduction : int64_t { kNone, kSum, kMean };

// Where each tensor is among the launcher's buffers, or -1. All but `input` and `grad` are dense.
struct Places {
  int64_t input;
  int64_t grad;      // Of a result that has the input's shape. It has the input's dtype too.
  int64_t row_grad;  // Of a result with one number for each row, in the arithmetic's type.
  int64_t weight, bias, target;
  int64_t out;
  int64_t parameter_grads;  // The weight's and then any bias's, in the arithmetic's type.
};

struct Rows {
  Formula formula;
  int64_t backward;
  Scalar element, result, weight, bias;
  int64_t count, length;
  int64_t input_stride, grad_stride;  // From row to row.
  double constant;                    // A norm's eps, or a variance's divisor.
  int64_t ignore_index;
  int64_t inner;  // If over 1, the rows are the columns of dense (count / inner, length, inner)
                  // tensors.
  Places places;
  Reduction reduction;
  // For a group norm: row i is group `i % groups`, and is `channels` equal runs of elements.
  int64_t groups, channels;
};

// `Real` is the type that arithmetic is done in.
template <class Real>
struct BuffersOf {
  const void *input, *grad;
  const Real* row_grad;
  const void *weight, *bias;
  const int64_t* target;
  void* out;
  Real* parameter_grads;

  BuffersOf(const Places& at, void* const* buffers) {
    const auto find = [&](int64_t place) { return place < 0 ? nullptr : buffers[place]; };
    input = find(at.input), grad = find(at.grad), weight = find(at.weight), bias = find(at.bias);
    row_grad = static_cast<Real*>(find(at.row_grad));
    target = static_cast<int64_t*>(find(at.target));
    out = find(at.out), parameter_grads = static_cast<Real*>(find(at.parameter_grads));
  }
};

using Buffers = BuffersOf<float>;

}  // namespace redux::rows
