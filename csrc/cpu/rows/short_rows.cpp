// Softmaxes, logsumexp and cross-entropy over rows of under kBlock (32) elements, such as a few
// classes. Such a row would fill only a part of a vector. So a batch of rows is transposed, and
// each lane of a SIMD vector takes a whole row.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as a few passes over
// a row. A Row class holds the data between those passes, and formulas.h says what its public
// methods do.
#include "common/combiners.h"
#include "common/rows/formulas.h"
#include "cpu/blocks.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/rows/losses.h"

namespace redux::cpu {
namespace {

// `kBlock` rows, transposed and padded to `kLength` elements.
template <int kLength>
struct Batch {
  float x[kLength][kBlock], grad[kLength][kBlock], out[kLength][kBlock], row_grad[kBlock];
  int32_t target[kBlock];
  float target_logit[kBlock];
};

// The Row class for one row of a batch. Its own loops are unrolled, so that the compiler can
// vectorize the loop over the rows.
template <int kLength>
class LaneRow {
 public:
  REDUX_INLINE LaneRow(Batch<kLength>& batch, int lane)
      : batch_(batch), lane_(lane), target_logit_(batch.target_logit[lane]) {
    for_each([&](int i) __attribute__((always_inline)) { x_[i] = batch.x[i][lane]; });
  }

  REDUX_INLINE float row_grad() const { return batch_.row_grad[lane_]; }
  REDUX_INLINE int32_t target() const { return batch_.target[lane_]; }
  REDUX_INLINE void write_scalar(float value) const { batch_.out[0][lane_] = value; }

  // These formulas ask only for the element at the target.
  REDUX_INLINE float x_at(int64_t) const { return target_logit_; }

  REDUX_INLINE float max() const { return combine_subtree<Extreme<float, true>, kLength>(x_); }

  // The padding adds nothing: it is -inf where an `exp` is summed, and its gradient is 0.
  template <class F>
  REDUX_INLINE float sum(F f) const {
    float terms[kLength];
    for_each([&](int i) __attribute__((always_inline)) { terms[i] = f(element(i)); });
    return 0.0f + combine_tree<Add<float>>(terms);
  }

  template <class F>
  REDUX_INLINE auto cache(F f) {
    for_each([&](int i) __attribute__((always_inline)) { x_[i] = f(element(i)); });
    return [](const rows::Element& cached) __attribute__((always_inline)) { return cached.x; };
  }

  template <class F>
  REDUX_INLINE void write(F f) const {
    for_each([&](int i) __attribute__((always_inline)) { batch_.out[i][lane_] = f(element(i)); });
  }

 private:
  template <class Visit>
  static REDUX_INLINE void for_each(Visit visit) {
#pragma GCC unroll 32
    for (int i = 0; i < kLength; ++i) visit(i);
  }

  REDUX_INLINE rows::Element element(int i) const {
    return {x_[i], batch_.grad[i][lane_], /*weight=*/1, /*bias=*/0, /*base_column=*/0, i};
  }

  Batch<kLength>& batch_;
  int lane_;
  float target_logit_, x_[kLength];
};

template <class Passes, int kLength>
REDUX_INLINE void run_batch(Batch<kLength>* batch) {
  // A lambda that is not inlined is compiled without the vector instructions.
  for_each_in_block([&](int lane) __attribute__((always_inline)) {
    LaneRow<kLength> row(*batch, lane);
    Passes::run(row);
  });
}

// Where a batch's `count` rows lie in a tensor, in elements. They are the rows of a matrix, or, if
// `row_stride` is 1, neighbouring columns of one, which need no transposing.
struct BatchLayout {
  int64_t first, count, length, row_stride, element_stride;

  void load(const void* tensor, Scalar dtype, float (*to)[kBlock]) const {
    const auto address = [&](int64_t offset) {
      return static_cast<const char*>(tensor) + (first + offset) * size_of(dtype);
    };
    if (row_stride == 1) {
      for (int64_t i = 0; i < length; ++i)
        load_floats(address(i * element_stride), dtype, count, to[i]);
      return;
    }
    float rows[kBlock * kBlock];
    const int64_t rows_per_load = row_stride == length ? count : 1;
    for (int64_t row = 0; row < count; row += rows_per_load)
      load_floats(address(row * row_stride), dtype, rows_per_load * length, rows + row * length);
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t row = 0; row < count; ++row) to[i][row] = rows[row * length + i];
    }
  }

  // Stores a batch. Unless `row_stride` is 1, the rows must have no gaps between them.
  void store(const float (*from)[kBlock], Scalar dtype, void* tensor) const {
    const auto address = [&](int64_t offset) {
      return static_cast<char*>(tensor) + (first + offset) * size_of(dtype);
    };
    if (row_stride == 1) {
      for (int64_t i = 0; i < length; ++i)
        store_floats(from[i], dtype, count, address(i * element_stride));
      return;
    }
    float rows[kBlock * kBlock];
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t row = 0; row < count; ++row) rows[row * length + i] = from[i][row];
    }
    store_floats(rows, dtype, count * length, address(0));
  }
};

// Shares the batches among the threads. Each is loaded, run and stored in turn.
template <class Passes, int kLength>
const char* run_batches(const rows::Rows& rows, const rows::Buffers<float>& buffers) {
  // Where the rows are the columns of several matrices, no batch takes columns from two of them.
  const int64_t matrix_rows = rows.inner > 1 ? rows.inner : rows.count;
  const int64_t matrix_batches = ceil_div<int64_t>(matrix_rows, kBlock);
  const auto run = vectorized<run_batch<Passes, kLength>>();
  const auto work = [&](int64_t begin, int64_t end) {
    Batch<kLength> batch{};
    if constexpr (Passes::kTakesMax)
      std::fill(batch.x[0] + rows.length * kBlock, batch.x[0] + kLength * kBlock, -INFINITY);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t matrix = index / matrix_batches, in_matrix = index % matrix_batches * kBlock;
      const int64_t row = matrix * matrix_rows + in_matrix;
      const int64_t count = std::min<int64_t>(kBlock, matrix_rows - in_matrix);
      const auto layout = [&](int64_t row_stride) -> BatchLayout {
        if (rows.inner == 1) return {row * row_stride, count, rows.length, row_stride, 1};
        return {matrix * rows.length * rows.inner + in_matrix, count, rows.length, 1, rows.inner};
      };
      layout(rows.input_stride).load(buffers.input, rows.element, batch.x);
      if constexpr (Passes::kReadsGrad)
        layout(rows.grad_stride).load(buffers.grad, rows.element, batch.grad);
      if (buffers.row_grad) std::copy_n(buffers.row_grad + row, count, batch.row_grad);
      for (int64_t i = 0; buffers.target && i < count; ++i) {
        const int64_t target = buffers.target[row + i];
        const bool is_ignored = target == rows.ignore_index || target < 0 || target >= rows.length;
        batch.target[i] = is_ignored ? -1 : target;
        batch.target_logit[i] = batch.x[std::max(batch.target[i], 0)][i];
      }
      run(&batch);
      const auto out = Passes::kWritesRow ? layout(rows.length)
                                          : BatchLayout{row, count, /*length=*/1, /*row_stride=*/1,
                                                        /*element_stride=*/0};
      out.store(batch.out, rows.result, buffers.out);
    }
  };
  return parallel_for(rows.count / matrix_rows * matrix_batches, kBlock * kLength, work);
}

// Runs the smallest compiled length that holds the rows. Python sends no norm, variance or longer
// row here, so those get the error that the library is out of date.
const char* run_by_length(const rows::Rows& rows, const rows::Buffers<float>& buffers) {
  return visit_passes(rows, [&](auto passes) -> const char* {
    using Passes = decltype(passes);
    if constexpr (!Passes::kNorm && !Passes::kVariance) {
      if (rows.length <= 4) return run_batches<Passes, 4>(rows, buffers);
      if (rows.length <= 16) return run_batches<Passes, 16>(rows, buffers);
      if (rows.length <= 32) return run_batches<Passes, 32>(rows, buffers);
    }
    return kOutOfDate;
  });
}

const char* launch_short_rows(const rows::Rows& rows, void* const* addresses, void* /*stream*/) {
  return with_losses_summed(rows, rows::Buffers<float>(addresses), run_by_length);
}

const RegisterLauncher launcher("short_rows", unpacking<rows::Rows, launch_short_rows>);

}  // namespace
}  // namespace redux::cpu
