// What the four CUDA row kernels share: their argument, the reading of a norm's weight and bias,
// and RowBase, the base of their Row classes.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as a few passes over
// a row. A Row class holds the data between those passes, and formulas.h says what its public
// methods do. `Passes` is the formula, and a vector is 16 bytes of elements.
#pragma once

#include "common/combiners.h"
#include "common/rows/formulas.h"
#include "cuda/memory/writer.cuh"
#include "cuda/rows/params.h"

namespace redux::cuda {

constexpr int kMaxRowThreads = 512;

using Sum = Add<float>;
using Max = Extreme<float, true>;

// A row kernel's one argument: its parameters, and the addresses of its tensors.
template <class Params>
struct RowArgs : Params {
  rows::Buffers<float> buffers;
};

// Launches a kernel that takes RowArgs. Returns null, or an error.
template <class Params>
const char* launch_row_kernel(const void* kernel, const Params& params, void* const* addresses,
                              void* stream) {
  RowArgs<Params> args{params, rows::Buffers<float>(addresses)};
  return launch(kernel, params.config, &args, stream);
}

// Calls `visit` with a zero of the type that `dtype` names, which must be a float of 16 or 32 bits.
template <class Visit>
REDUX_DEVICE void visit_float(Scalar dtype, Visit visit) {
  if (dtype == Scalar::kF32) return visit(float{});
  if (dtype == Scalar::kF16) return visit(Half{});
  visit(BFloat16{});
}

// Reads a weight or a bias as floats. Its dtype is the input's, which is `In`, or float32.
template <class In>
struct Parameter {
  const void* base;  // Null if there is none.
  Scalar dtype;
  float neutral;  // What every column reads if there is none.

  REDUX_DEVICE float operator[](int64_t column) const {
    if (base == nullptr) return neutral;
    return is_float32() ? static_cast<const float*>(base)[column]
                        : float(static_cast<const In*>(base)[column]);
  }

  // Reads the values for one whole vector of the input. `column` must be a multiple of its length.
  REDUX_DEVICE void load(float (&values)[kPerVector<In>], int64_t column) const {
    if (base == nullptr) {
#pragma unroll
      for (float& value : values) value = neutral;
    } else if (is_float32()) {
      load(values, static_cast<const float*>(base) + column);
    } else {
      load(values, static_cast<const In*>(base) + column);
    }
  }

  // Reads the same number of values one by one, so `column` may be any column. Only `count` columns
  // are left in the row, and the values past those are `neutral`.
  REDUX_DEVICE void gather(float (&values)[kPerVector<In>], int64_t column, int count) const {
    const auto read = [&](const auto* address) {
#pragma unroll
      for (int i = 0; i < kPerVector<In>; ++i) {
        if (i < count) values[i] = address[column + i];
      }
    };
#pragma unroll
    for (float& value : values) value = neutral;
    if (base == nullptr) return;
    is_float32() ? read(static_cast<const float*>(base)) : read(static_cast<const In*>(base));
  }

 private:
  REDUX_DEVICE bool is_float32() const { return sizeof(In) == 4 || dtype == Scalar::kF32; }

  template <class T>
  static REDUX_DEVICE void load(float (&values)[kPerVector<In>], const T* address) {
#pragma unroll
    for (int i = 0; i < kPerVector<In>; i += kPerVector<T>) {
      const Vector vector = load_aligned(reinterpret_cast<const char*>(address + i));
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j) values[i + j] = widened<T>(vector, j);
    }
  }
};

// The base of each kernel's Row class. Every thread has its own Row object, for the row that it
// works on. The derived class sets `row_index_`, `in_range_` and `is_leader_`.
template <class Passes, class In>
class RowBase {
 public:
  REDUX_DEVICE int64_t length() const { return rows_.length; }
  REDUX_DEVICE float eps_or_divisor() const { return float(rows_.eps_or_divisor); }
  REDUX_DEVICE float row_grad() const { return buffers_.row_grad[row_index_]; }

  REDUX_DEVICE float x_at(int64_t column) const {
    return static_cast<const In*>(buffers_.input)[row_index_ * rows_.input_stride + column];
  }

  REDUX_DEVICE int64_t target() const {
    return needs_target() ? checked_target(buffers_.target[row_index_]) : -1;
  }

  // The rows of a block share its barriers, so they must all make the same passes.
  REDUX_DEVICE bool any(bool condition) const { return __syncthreads_or(in_range_ && condition); }

  REDUX_DEVICE void write_scalar(float value) const {
    if (!is_leader_ || !in_range_) return;
    visit_float(rows_.result,
                [&](auto zero) { static_cast<decltype(zero)*>(buffers_.out)[row_index_] = value; });
  }

 protected:
  // The `x` of a column past the row's end. -inf changes no maximum, and its `exp` adds nothing.
  static constexpr float kPadding = Passes::kTakesMax ? -INFINITY : 0.0f;

  REDUX_DEVICE RowBase(const rows::Rows& rows, const rows::Buffers<float>& buffers)
      : rows_(rows), buffers_(buffers) {}

  // In the forward pass, only the thread that writes the loss needs the target.
  REDUX_DEVICE bool needs_target() const {
    return Passes::kFormula == rows::Formula::kCrossEntropy && (Passes::kBackward || is_leader_);
  }

  // Returns the target, or -1 if it is ignored. One that is out of range fails an assertion.
  REDUX_DEVICE int64_t checked_target(int64_t target) const {
    if (target == rows_.ignore_index) return -1;
    if (target >= 0 && target < rows_.length) return target;
    if (is_leader_ && in_range_)
      __assert_fail("redux::cross_entropy: a target is out of bounds", __FILE__, __LINE__, "");
    return -1;
  }

  // The compiler drops the loads of a parameter that a pass does not use.
  REDUX_DEVICE Parameter<In> weight() const {
    return {Passes::kNorm ? buffers_.weight : nullptr, rows_.weight, 1.0f};
  }

  REDUX_DEVICE Parameter<In> bias() const {
    return {Passes::kNorm && !Passes::kBackward ? buffers_.bias : nullptr, rows_.bias, -0.0f};
  }

  const rows::Rows& rows_;
  const rows::Buffers<float>& buffers_;
  int64_t row_index_;
  // False for a spare thread past the last row. It runs the formula too, so that all threads reach
  // each shuffle and barrier, but it writes nothing.
  bool in_range_;
  bool is_leader_;  // True for the one thread per row that writes a scalar result.
};

// Returns the greater of each pair of elements, or NaN if either is.
template <class T>
REDUX_DEVICE Vector elementwise_max(Vector a, const Vector& b) {
#if __CUDA_ARCH__ >= 800
  constexpr bool kTwoAtATime = sizeof(T) == 2;
#else
  constexpr bool kTwoAtATime = false;
#endif
  if constexpr (kTwoAtATime) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a.word[i]) : "r"(b.word[i]));
      } else {
        asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a.word[i]) : "r"(b.word[i]));
      }
    }
    return a;
  } else {
    float values[kPerVector<T>];
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i)
      values[i] = Max::combine(widened<T>(a, i), widened<T>(b, i));
    return rounded<T, kPerVector<T>>(values);
  }
}

// Returns the greatest element of a vector, or NaN if it has one.
template <class T>
REDUX_DEVICE float max_of_vector(const Vector& vector) {
  float values[kPerVector<T>];
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) values[i] = widened<T>(vector, i);
  return combine_tree<Max>(values);
}

}  // namespace redux::cuda
