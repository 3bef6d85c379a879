// The parameters of the CPU's convolutions, which torch_reduce_ops/_operators/convolution/cpu.py
// packs. problem.py there defines the terms. The buffers of every launcher that takes
// ConvolutionParams are: input, weight, bias and out.
#pragma once

#include "common/basics.h"

namespace redux::cpu {

constexpr int kSpatialDims = 3;

// The dims of the input and of the result are the batch, the groups, the channels of a group, and
// the spatial dims. Those of the weight are the groups, the output channels, the input channels,
// and the taps.
struct TensorLayout {
  int64_t sizes[3 + kSpatialDims], strides[3 + kSpatialDims];
};

// A tap of a position reads the input at `start + position * stride + tap * dilation`.
struct Axis {
  int64_t start, stride, dilation;
};

// For a weight's gradient, `out` is the result's gradient, and `weight` is written.
struct ConvolutionParams {
  Scalar element;  // The dtype of the tensor that is written. All others are float32 or float64.
  TensorLayout input, weight, out;
  Axis axes[kSpatialDims];
  int64_t run_length;  // The positions in a run of a weight's gradient.
};

// Copies a batch of matrices to float32 or float64. The dims are two of the batch, the rows and the
// columns. The buffers are the source and the target.
struct CopyParams {
  Scalar element;  // The source's dtype.
  int64_t sizes[4], source_strides[4], target_strides[4];
};

}  // namespace redux::cpu
