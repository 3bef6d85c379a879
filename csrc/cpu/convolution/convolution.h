// A convolution with its addresses, and the walks over its positions and taps that all of this
// folder's kernels share.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/convolution/params.h"
#include "cpu/matrices/matrices.h"

namespace redux::cpu {

// An index along each spatial dim: a position of the result, or a tap of the weight.
using Place = std::array<int64_t, kSpatialDims>;

inline int64_t places_in(const TensorLayout& layout) {
  return layout.sizes[3] * layout.sizes[4] * layout.sizes[5];
}

inline int64_t offset_of(const TensorLayout& layout, const Place& place) {
  return place[0] * layout.strides[3] + place[1] * layout.strides[4] + place[2] * layout.strides[5];
}

// Walks in row-major order over the places of a tensor, and on through its samples.
struct Cursor {
  const int64_t* sizes;
  int64_t sample;
  Place place;

  Cursor(const TensorLayout& layout, int64_t index) : sizes(layout.sizes + 3) {
    for (int dim = kSpatialDims - 1; dim >= 0; index /= sizes[dim--])
      place[dim] = index % sizes[dim];
    sample = index;
  }

  int64_t left_in_line() const { return sizes[2] - place[2]; }

  // `steps` must not exceed `left_in_line()`.
  void advance(int64_t steps = 1) {
    place[2] += steps;
    for (int dim = kSpatialDims - 1; dim >= 0 && place[dim] == sizes[dim]; --dim) {
      place[dim] = 0;
      ++(dim ? place[dim - 1] : sample);
    }
  }
};

// The steps along one line, among some that were asked about, that read inside the input.
struct Inside {
  int64_t first, end;
  int64_t offset;  // Of the input element that step 0 would read, in the first group and channel.
};

struct Convolution : ConvolutionParams {
  void *input_data, *weight_data, *bias_data, *out_data;  // An absent bias is null.

  Convolution(const ConvolutionParams& params, void* const* buffers)
      : ConvolutionParams(params),
        input_data(buffers[0]),
        weight_data(buffers[1]),
        bias_data(buffers[2]),
        out_data(buffers[3]) {}

  int64_t groups() const { return weight.sizes[0]; }
  int64_t output_channels() const { return weight.sizes[1]; }
  int64_t input_channels() const { return weight.sizes[2]; }
  int64_t patch_count() const { return out.sizes[0] * places_in(out); }
  int64_t patch_length() const { return places_in(weight) * input_channels(); }

  // Tells which of `count` positions, from this one on along its line, read this tap inside the
  // input.
  Inside inside(const Cursor& position, const Place& tap, int64_t count) const {
    Place read;
    for (int dim = 0; dim < kSpatialDims; ++dim) {
      const Axis& axis = axes[dim];
      read[dim] = axis.start + position.place[dim] * axis.stride + tap[dim] * axis.dilation;
      if (dim < 2 && (read[dim] < 0 || read[dim] >= input.sizes[3 + dim])) return {0, 0, 0};
    }
    const int64_t stride = axes[2].stride, room = input.sizes[5] - read[2];
    const int64_t first = read[2] < 0 ? std::min(ceil_div(-read[2], stride), count) : 0;
    const int64_t end = room > (count - 1) * stride ? count : room > 0 ? ceil_div(room, stride) : 0;
    return {first, std::max(first, end),
            position.sample * input.strides[0] + offset_of(input, read)};
  }
};

}  // namespace redux::cpu
