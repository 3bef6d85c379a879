// Softmax and its kin over a few classes. Such a row would fill only a part of a vector, so here
// each lane of a vector takes a whole row.
#include "common/combiners.h"
#include "common/rows/formulas.h"
#include "cpu/blocks.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/rows/losses.h"
#include "cpu/rows/params.h"

namespace redux::cpu {
namespace {

// `kBlock` rows, transposed and padded to `kLength` elements.
template <int kLength>
struct Batch {
  float x[kLength][kBlock], grad[kLength][kBlock], out[kLength][kBlock], row_grad[kBlock];
  int32_t target[kBlock];
  float at_target[kBlock];
};

// One row of a batch. Its loops are unrolled, so that the compiler can vectorize the one over rows.
template <int kLength>
struct Lane {
  Batch<kLength>& batch;
  int lane;

  REDUX_INLINE float row_grad() const { return batch.row_grad[lane]; }
  REDUX_INLINE int32_t target() const { return batch.target[lane]; }
  REDUX_INLINE void write_one(float value) const { batch.out[0][lane] = value; }

  // These formulas ask only for the target's.
  REDUX_INLINE float at_column(int64_t) const { return at_target_; }

  REDUX_INLINE float max() const { return combine_subtree<Extreme<float, true>, kLength>(values_); }

  // The padding adds nothing: it is -inf where an `exp` is summed, and its gradient is 0.
  template <class F>
  REDUX_INLINE float sum(F f) const {
    float terms[kLength];
    for_each([&](int i) __attribute__((always_inline)) { terms[i] = f(element(i)); });
    return 0.0f + combine_tree<Add<float>>(terms);
  }

  template <class F>
  REDUX_INLINE auto keep(F f) {
    for_each([&](int i) __attribute__((always_inline)) { values_[i] = f(element(i)); });
    return [](const rows::Element& e) __attribute__((always_inline)) { return e.x; };
  }

  template <class F>
  REDUX_INLINE void write(F f) const {
    for_each([&](int i) __attribute__((always_inline)) { batch.out[i][lane] = f(element(i)); });
  }

  REDUX_INLINE Lane(Batch<kLength>& batch, int lane)
      : batch(batch), lane(lane), at_target_(batch.at_target[lane]) {
    for_each([&](int i) __attribute__((always_inline)) { values_[i] = batch.x[i][lane]; });
  }

 private:
  template <class Visit>
  static REDUX_INLINE void for_each(Visit visit) {
#pragma GCC unroll 32
    for (int i = 0; i < kLength; ++i) visit(i);
  }

  REDUX_INLINE rows::Element element(int i) const {
    return {values_[i], batch.grad[i][lane], 1, 0, 0, i};
  }

  float at_target_, values_[kLength];
};

template <class Program, int kLength>
REDUX_INLINE void run_batch(Batch<kLength>* batch) {
  // A lambda that is not inlined is compiled without the vector instructions.
  for_each_in_block([&](int lane) __attribute__((always_inline)) {
    Lane<kLength> row(*batch, lane);
    Program::run(row);
  });
}

// Where up to `kBlock` consecutive rows lie in a tensor, in elements. They are the rows of a
// matrix, or neighbouring columns of one.
struct Place {
  int64_t first, count, length, row_stride, element_stride;

  void load(const void* tensor, Scalar dtype, float (*to)[kBlock]) const {
    const auto address = [&](int64_t at) {
      return static_cast<const char*>(tensor) + (first + at) * size_of(dtype);
    };
    if (row_stride == 1) {
      for (int64_t i = 0; i < length; ++i)
        load_floats(address(i * element_stride), dtype, count, to[i]);
      return;
    }
    float rows[kBlock * kBlock];
    const int64_t at_once = row_stride == length ? count : 1;
    for (int64_t row = 0; row < count; row += at_once)
      load_floats(address(row * row_stride), dtype, at_once * length, rows + row * length);
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t row = 0; row < count; ++row) to[i][row] = rows[row * length + i];
    }
  }

  // Results are dense.
  void store(const float (*from)[kBlock], Scalar dtype, void* tensor) const {
    const auto address = [&](int64_t at) {
      return static_cast<char*>(tensor) + (first + at) * size_of(dtype);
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

template <class Program, int kLength>
const char* run_batches(const rows::Rows& p, const rows::Buffers& at) {
  // No batch takes columns from two matrices.
  const int64_t side_by_side = p.inner > 1 ? p.inner : p.count;
  const int64_t per_matrix = ceil_div<int64_t>(side_by_side, kBlock);
  const auto run = vectorized<run_batch<Program, kLength>>();
  return parallel_for(
      p.count / side_by_side * per_matrix, kBlock * kLength, [&](int64_t begin, int64_t end) {
        Batch<kLength> batch{};
        if constexpr (Program::kTakesMax)
          std::fill(batch.x[0] + p.length * kBlock, batch.x[0] + kLength * kBlock, -INFINITY);
        for (int64_t index = begin; index < end; ++index) {
          const int64_t matrix = index / per_matrix, column = index % per_matrix * kBlock;
          const int64_t row = matrix * side_by_side + column,
                        count = std::min<int64_t>(kBlock, side_by_side - column);
          const auto place = [&](int64_t row_stride) {
            if (p.inner > 1)
              return Place{matrix * p.length * p.inner + column, count, p.length, 1, p.inner};
            return Place{row * row_stride, count, p.length, row_stride, 1};
          };
          place(p.input_stride).load(at.input, p.element, batch.x);
          if constexpr (Program::kReadsGrad)
            place(p.grad_stride).load(at.grad, p.element, batch.grad);
          if (at.row_grad) std::copy_n(at.row_grad + row, count, batch.row_grad);
          for (int64_t i = 0; at.target && i < count; ++i) {
            const int64_t target = at.target[row + i];
            batch.target[i] =
                target == p.ignore_index || target < 0 || target >= p.length ? -1 : target;
            batch.at_target[i] = batch.x[std::max(batch.target[i], 0)][i];
          }
          run(&batch);
          const Place result = Program::kWritesRow ? place(p.length) : Place{row, count, 1, 1, 0};
          result.store(batch.out, p.result, at.out);
        }
      });
}

const char* run_by_length(const rows::Rows& p, const rows::Buffers& at) {
  return visit_program(p, [&](auto program) -> const char* {
    using Program = decltype(program);
    if constexpr (!Program::kNorm && !Program::kVariance) {
      if (p.length <= 4) return run_batches<Program, 4>(p, at);
      if (p.length <= 16) return run_batches<Program, 16>(p, at);
      if (p.length <= 32) return run_batches<Program, 32>(p, at);
    }
    return kOutOfDate;
  });
}

const char* run_short_rows(const RowsParams& params, void* const* buffers, void*) {
  return with_losses_summed<float>(params.rows, {params.rows.places, buffers}, run_by_length);
}

const RegisterLauncher launcher("short_rows", unpacking<RowsParams, run_short_rows>);

}  // namespace
}  // namespace redux::cpu
