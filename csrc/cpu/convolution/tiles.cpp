// Convolutions that are not depthwise, and their weights' gradients, as matrix products.
//
//   result:             (positions, patch) @ (patch, output channels)
//   weight's gradient:  (output channels, positions) @ (positions, patch)
//
// Each group is one product. matrices/tiled.h has the loops. They ask for one cache-sized part of
// the patches at a time, which is gathered here, so the whole input is never unfolded.
#include <cstring>

#include "cpu/convolution/convolution.h"
#include "cpu/matrices/tiled.h"

namespace redux::cpu {
namespace {

// Cuts the elements [first, first + length) of a patch where one tap ends, and calls
// `work(tap, first channel, index among these elements, count)` for each piece.
template <class Work>
void for_each_tap(const Convolution& convolution, int64_t first, int64_t length, Work work) {
  const int64_t channels = convolution.input_channels();
  Cursor tap(convolution.weight, first / channels);
  for (int64_t done = 0, channel = first % channels; done < length; channel = 0, tap.advance()) {
    const int64_t count = std::min(channels - channel, length - done);
    work(tap.place, channel, done, count);
    done += count;
  }
}

// Cuts the positions [first, first + length) where one line ends, and calls
// `work(first position, index among these positions, count)` for each piece.
template <class Work>
void for_each_line(const Convolution& convolution, int64_t first, int64_t length, Work work) {
  Cursor position(convolution.out, first);
  for (int64_t done = 0; done < length;) {
    const int64_t count = std::min(position.left_in_line(), length - done);
    work(position, done, count);
    done += count, position.advance(count);
  }
}

// The few channels of an image are copied faster by this than by a call of `memcpy`.
template <class T>
REDUX_INLINE void copy_channels(const T* source, T* target, int64_t count) {
  if (count > 4) return void(std::memcpy(target, source, count * sizeof(T)));
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    if (i < count) target[i] = source[i];
  }
}

// Gathers a part of one group's matrix of patches, whose rows are the positions.
template <class T>
void gather_patches(const Convolution& convolution, const Part& part, View target) {
  const TensorLayout& layout = convolution.input;
  const T* const input = static_cast<T*>(convolution.input_data) + part.matrix * layout.strides[1];
  const int64_t step = convolution.axes[2].stride * layout.strides[5], pitch = target.row_stride;
  for_each_line(convolution, part.row, part.rows, [&](const Cursor& line, int64_t row, int64_t n) {
    const auto gather = [&](const Place& tap, int64_t channel, int64_t column, int64_t count) {
      const Inside inside = convolution.inside(line, tap, n);
      T* const rows = static_cast<T*>(target.data) + row * pitch + column;
      for (int64_t i = 0; i < inside.first; ++i) std::fill_n(rows + i * pitch, count, T(0));
      for (int64_t i = inside.first; i < inside.end; ++i)
        copy_channels(input + (inside.offset + i * step + channel), rows + i * pitch, count);
      for (int64_t i = inside.end; i < n; ++i) std::fill_n(rows + i * pitch, count, T(0));
    };
    for_each_tap(convolution, part.column, part.columns, gather);
  });
}

// Calls `work(view, index among the part's rows, count)` for each piece of a part of one group's
// result, whose rows are the positions. The view is that piece in `out`.
template <class Work>
void for_each_piece_of_out(const Convolution& convolution, Scalar dtype, const Part& part,
                           Work work) {
  const int64_t *sizes = convolution.out.sizes, *strides = convolution.out.strides;
  const View out{convolution.out_data, dtype, strides[5], strides[2]};
  // Where the lines follow on in memory, a piece may go on to the end of its sample.
  const bool is_dense = (sizes[4] == 1 || strides[4] == sizes[5] * strides[5]) &&
                        (sizes[3] == 1 || strides[3] == sizes[4] * sizes[5] * strides[5]);
  const int64_t longest = is_dense ? places_in(convolution.out) : sizes[5];
  for (int64_t done = 0; done < part.rows;) {
    const Cursor position(convolution.out, part.row + done);
    const int64_t count = std::min(longest - (part.row + done) % longest, part.rows - done);
    const int64_t offset = position.sample * strides[0] + part.matrix * strides[1] +
                           offset_of(convolution.out, position.place);
    work(out.moved(offset).from(0, part.column), done, count);
    done += count;
  }
}

// Returns one tap of a group's weight, whose rows are the input channels.
View weight_of(const Convolution& convolution, Scalar dtype, int64_t group, const Place& tap) {
  const int64_t* strides = convolution.weight.strides;
  return View{convolution.weight_data, dtype, strides[2], strides[1]}.moved(
      group * strides[0] + offset_of(convolution.weight, tap));
}

// The `Operands` of the TiledProduct that computes the result.
template <class T>
struct Forward {
  const Convolution& convolution;

  int64_t strip_rows() const { return kStripRows; }

  View left(const Part& part, T* strip) const {
    const View patches = view_of(strip, pitch_of(part.columns));
    gather_patches<T>(convolution, part, patches);
    return patches;
  }

  View right(const Part& part, View block) const {
    const auto stage = [&](const Place& tap, int64_t channel, int64_t row, int64_t count) {
      const View weight = weight_of(convolution, kDtype<T>, part.matrix, tap);
      // A weight without contiguous channels is copied by element, a cache line of columns at a
      // time.
      const int64_t width = weight.row_stride == 1 || weight.column_stride == 1 ? part.columns : 16;
      for (int64_t j = 0; j < part.columns; j += width) {
        copy(weight.from(channel, part.column + j), block.from(row, j), count,
             std::min(width, part.columns - j));
      }
    };
    for_each_tap(convolution, part.row, part.rows, stage);
    return block;
  }

  void finish(const Part& tile, View total, View /*spare*/) const {
    if (T* const bias = static_cast<T*>(convolution.bias_data)) {
      T* const first = bias + tile.matrix * convolution.output_channels() + tile.column;
      add_to<T>(total, view_of(first, /*row_stride=*/0), tile.rows, tile.columns);
    }
    for_each_piece_of_out(convolution, convolution.element, tile,
                          [&](View out, int64_t row, int64_t count) {
                            copy(total.from(row, 0), out, count, tile.columns);
                          });
  }
};

// The `Operands` of the TiledProduct that computes the weight's gradient.
template <class T>
struct WeightGradient {
  const Convolution& convolution;

  int64_t strip_rows() const { return 2 * kStripRows; }

  View left(const Part& part, T* strip) const {
    const View grads = view_of(strip, strip_rows());
    const Part transposed{part.matrix, part.column, part.row, part.columns, part.rows};
    for_each_piece_of_out(convolution, kDtype<T>, transposed,
                          [&](View grad, int64_t row, int64_t count) {
                            copy(grad, grads.from(row, 0), count, part.rows);
                          });
    return grads.transposed();
  }

  View right(const Part& part, View block) const {
    gather_patches<T>(convolution, part, block);
    return block;
  }

  void finish(const Part& tile, View total, View spare) const {
    // The runs are added to +0.0, which shows only in the sign of a total of zero.
    std::fill_n(static_cast<T*>(spare.data), tile.columns, T(0));
    spare.row_stride = 0;
    add_to<T>(total, spare, tile.rows, tile.columns);
    const auto store = [&](const Place& tap, int64_t channel, int64_t column, int64_t count) {
      const View weight = weight_of(convolution, convolution.element, tile.matrix, tap);
      copy(total.from(0, column), weight.from(channel, tile.row).transposed(), tile.rows, count);
    };
    for_each_tap(convolution, tile.column, tile.columns, store);
  }
};

const char* convolve(const ConvolutionParams& params, void* const* buffers, void* /*stream*/) {
  const Convolution convolution(params, buffers);
  const ProductSizes sizes{convolution.groups(), convolution.patch_count(),
                           convolution.output_channels(), convolution.patch_length()};
  return multiply_in_tiles<Forward>(params.element, sizes, convolution);
}

const char* weight_gradient(const ConvolutionParams& params, void* const* buffers,
                            void* /*stream*/) {
  const Convolution convolution(params, buffers);
  const ProductSizes sizes{convolution.groups(), convolution.output_channels(),
                           convolution.patch_length(), convolution.patch_count(),
                           params.run_length};
  return multiply_in_tiles<WeightGradient>(params.element, sizes, convolution);
}

const RegisterLauncher kLaunchers[] = {
    {"convolution", unpacking<ConvolutionParams, convolve>},
    {"weight_gradient", unpacking<ConvolutionParams, weight_gradient>},
};

}  // namespace
}  // namespace redux::cpu
