// Depthwise convolutions and their weights' gradients. Each group is one channel, and the channels
// of the input, the weight and a gradient are contiguous, so vectors run across them.
#include <cmath>

#include "cpu/convolution/convolution.h"
#include "cpu/matrices/tiled.h"

namespace redux::cpu {
namespace {

// A task takes this many channels, and for the result this many positions of one line.
constexpr int64_t kChannels = 128, kPositions = 32;
// These two numbers define the runs of a weight's gradient, as problem.py does.
constexpr int64_t kStripLength = 8, kStripsOfARun = 32;

// One tap of `count` neighbouring positions. For each position and channel, the input element times
// a factor is added to a sum. Each pointer moves by its own step from position to position.
template <class T>
struct Tap {
  const T* input;
  Inside inside;
  int64_t input_step, count, channels;
  const T* factors;
  int64_t factor_step;
  T* sums;
  int64_t sum_step;
};

template <class T>
REDUX_INLINE void add_tap_loop(const Tap<T>* tap) {
  static constexpr T kPadding[kChannels] = {};
  for (int64_t i = 0; i < tap->count; ++i) {
    const bool is_inside = tap->inside.first <= i && i < tap->inside.end;
    const T* __restrict input =
        is_inside ? tap->input + (tap->inside.offset + i * tap->input_step) : kPadding;
    const T* __restrict factors = tap->factors + i * tap->factor_step;
    T* __restrict sums = tap->sums + i * tap->sum_step;
    for (int64_t c = 0; c < tap->channels; ++c) sums[c] = std::fma(input[c], factors[c], sums[c]);
  }
}

template <class T>
void add_tap(const Tap<T>& tap) {
  static const auto loop = widest<add_tap_loop<T>>();
  loop(&tap);
}

template <class T>
const char* convolve(const Convolution& convolution) {
  const TensorLayout& out = convolution.out;
  const int64_t line_length = out.sizes[5], taps = places_in(convolution.weight);
  const int64_t pieces = ceil_div(line_length, kPositions);
  const int64_t blocks = ceil_div(convolution.groups(), kChannels);
  const int64_t input_step = convolution.axes[2].stride * convolution.input.strides[5];
  const auto run = [&](int64_t task, T* sums) {
    const int64_t channel = task % blocks * kChannels, piece = task / blocks;
    const int64_t channels = std::min(kChannels, convolution.groups() - channel);
    const Cursor position(out, piece / pieces * line_length + piece % pieces * kPositions);
    const int64_t count = std::min(kPositions, position.left_in_line());
    std::fill_n(sums, count * kChannels, T(0));
    for (int64_t index = 0; index < taps; ++index) {
      const Place tap = Cursor(convolution.weight, index).place;
      const T* const weights =
          static_cast<T*>(convolution.weight_data) + offset_of(convolution.weight, tap) + channel;
      add_tap<T>({static_cast<T*>(convolution.input_data) + channel,
                  convolution.inside(position, tap, count), input_step, count, channels, weights,
                  /*factor_step=*/0, sums, kChannels});
    }
    const View total = view_of(sums, kChannels);
    if (T* const bias = static_cast<T*>(convolution.bias_data))
      add_to<T>(total, view_of(bias + channel, /*row_stride=*/0), count, channels);
    const View results{convolution.out_data, convolution.element, out.strides[5], out.strides[1]};
    const int64_t offset = position.sample * out.strides[0] + offset_of(out, position.place);
    copy(total, results.moved(offset).from(0, channel), count, channels);
  };
  const int64_t cost = std::min(line_length, kPositions) * kChannels * (taps / 4 + 1);
  return for_each_task<T>(convolution.patch_count() / line_length * pieces * blocks, cost,
                          kPositions * kChannels, run);
}

// A task walks over all the positions for some channels, and keeps a sum and a total for each tap.
template <class T>
const char* weight_gradient(const Convolution& convolution) {
  constexpr int64_t kWidth = 32;  // Fewer channels than for the result, to give the threads tasks.
  const TensorLayout &grad = convolution.out, &weight = convolution.weight;
  const int64_t taps = places_in(weight);
  const int64_t input_step = convolution.axes[2].stride * convolution.input.strides[5];
  const auto run = [&](int64_t task, T* scratch) {
    const int64_t channel = task * kWidth;
    const int64_t channels = std::min(kWidth, convolution.groups() - channel);
    T *const sums = scratch, *const totals = scratch + taps * kWidth;
    std::fill_n(totals, taps * kWidth, T(0));
    for (Cursor position(grad, 0); position.sample < grad.sizes[0];) {
      std::fill_n(sums, taps * kWidth, T(0));
      for (int64_t strips = kStripsOfARun; strips && position.sample < grad.sizes[0];) {
        const int64_t count = std::min(strips * kStripLength, position.left_in_line());
        const T* const grads = static_cast<T*>(convolution.out_data) + channel +
                               position.sample * grad.strides[0] + offset_of(grad, position.place);
        Cursor tap(weight, 0);
        for (int64_t index = 0; index < taps; ++index, tap.advance()) {
          add_tap<T>({static_cast<T*>(convolution.input_data) + channel,
                      convolution.inside(position, tap.place, count), input_step, count, channels,
                      grads, grad.strides[5], sums + index * kWidth, /*sum_step=*/0});
        }
        strips -= ceil_div(count, kStripLength), position.advance(count);
      }
      add_to<T>(view_of(totals, kWidth), view_of(sums, kWidth), taps, channels);
    }
    const View result{convolution.weight_data, convolution.element, 0, weight.strides[0]};
    for (int64_t index = 0; index < taps; ++index) {
      const View target = result.moved(offset_of(weight, Cursor(weight, index).place));
      copy(view_of(totals + index * kWidth, kWidth), target.from(0, channel), 1, channels);
    }
  };
  return for_each_task<T>(ceil_div(convolution.groups(), kWidth),
                          convolution.patch_count() * taps * kWidth / 4, 2 * taps * kWidth, run);
}

template <auto kForFloat, auto kForDouble>
const char* by_dtype(const ConvolutionParams& params, void* const* buffers, void* /*stream*/) {
  return (params.element == Scalar::kF64 ? kForDouble : kForFloat)({params, buffers});
}

const RegisterLauncher kLaunchers[] = {
    {"depthwise_convolution",
     unpacking<ConvolutionParams, by_dtype<convolve<float>, convolve<double>>>},
    {"depthwise_weight_gradient",
     unpacking<ConvolutionParams, by_dtype<weight_gradient<float>, weight_gradient<double>>>},
};

}  // namespace
}  // namespace redux::cpu
