// What the row operators' kernels share: their arguments, the numbers that a formula has for each
// row, and a norm's weight and bias.
#pragma once

#include "common/combiners.h"
#include "common/rows/formulas.h"
#include "cuda/memory/writer.cuh"
#include "cuda/rows/params.h"

namespace redux::cuda {

constexpr int kMaxRowThreads = 512;

using Sum = Add<float>;
using Max = Extreme<float, true>;

template <class Params>
struct RowArgs : Params {
  rows::Buffers at;
};

template <class Visit>
REDUX_DEVICE void visit_float(Scalar dtype, Visit visit) {
  if (dtype == Scalar::kF32) return visit(float{});
  if (dtype == Scalar::kF16) return visit(Half{});
  visit(BFloat16{});
}

// A weight or a bias. It has the input's dtype, or float32.
template <class In>
struct Parameter {
  const void* base;  // Null if there is none.
  Scalar dtype;
  float neutral;

  REDUX_DEVICE float operator[](int64_t column) const {
    if (base == nullptr) return neutral;
    return is_wide() ? static_cast<const float*>(base)[column]
                     : float(static_cast<const In*>(base)[column]);
  }

  // For a whole, aligned vector of the input.
  REDUX_DEVICE void load(float (&values)[kPerVector<In>], int64_t column) const {
    if (base == nullptr) {
#pragma unroll
      for (float& value : values) value = neutral;
    } else if (is_wide()) {
      load(values, static_cast<const float*>(base) + column);
    } else {
      load(values, static_cast<const In*>(base) + column);
    }
  }

  // The same from any column, of which `count` are left in the row.
  REDUX_DEVICE void gather(float (&values)[kPerVector<In>], int64_t column, int count) const {
    const auto from = [&](const auto* address) {
#pragma unroll
      for (int i = 0; i < kPerVector<In>; ++i) {
        if (i < count) values[i] = address[column + i];
      }
    };
#pragma unroll
    for (float& value : values) value = neutral;
    if (base == nullptr) return;
    is_wide() ? from(static_cast<const float*>(base)) : from(static_cast<const In*>(base));
  }

 private:
  REDUX_DEVICE bool is_wide() const { return sizeof(In) == 4 || dtype == Scalar::kF32; }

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

template <class Program, class In>
class RowScalars {
 public:
  REDUX_DEVICE int64_t length() const { return p_.length; }
  REDUX_DEVICE float constant() const { return float(p_.constant); }
  REDUX_DEVICE float row_grad() const { return at_.row_grad[index_]; }

  REDUX_DEVICE float at_column(int64_t column) const {
    return static_cast<const In*>(at_.input)[index_ * p_.input_stride + column];
  }

  REDUX_DEVICE int64_t target() const { return needs_target() ? checked(at_.target[index_]) : -1; }

  // The rows of a block share its barriers, so they all make the same passes.
  REDUX_DEVICE bool any(bool condition) const { return __syncthreads_or(present_ && condition); }

  REDUX_DEVICE void write_one(float value) const {
    if (!leads_ || !present_) return;
    visit_float(p_.result,
                [&](auto zero) { static_cast<decltype(zero)*>(at_.out)[index_] = value; });
  }

 protected:
  // Past the row's end, where a formula has a maximum. Its `exp` adds nothing to a sum.
  static constexpr float kPadding = Program::kTakesMax ? -INFINITY : 0.0f;

  REDUX_DEVICE RowScalars(const rows::Rows& p, const rows::Buffers& at) : p_(p), at_(at) {}

  REDUX_DEVICE bool needs_target() const {
    return Program::kFormula == rows::Formula::kCrossEntropy && (Program::kBackward || leads_);
  }

  REDUX_DEVICE int64_t checked(int64_t target) const {
    if (target == p_.ignore_index) return -1;
    if (target >= 0 && target < p_.length) return target;
    if (leads_ && present_)
      __assert_fail("redux::cross_entropy: a target is out of bounds", __FILE__, __LINE__, "");
    return -1;
  }

  // The compiler drops the loads of a parameter that a pass does not use.
  REDUX_DEVICE Parameter<In> weight() const {
    return {Program::kNorm ? at_.weight : nullptr, p_.weight, 1.0f};
  }

  REDUX_DEVICE Parameter<In> bias() const {
    return {Program::kNorm && !Program::kBackward ? at_.bias : nullptr, p_.bias, -0.0f};
  }

  const rows::Rows& p_;
  const rows::Buffers& at_;
  int64_t index_;
  // Spare threads run the formula too, so that all reach each shuffle and barrier.
  bool present_;
  bool leads_;  // One thread leads each row.
};

// Element by element: NaN if either is. 16-bit ones are compared two at a time.
template <class T>
REDUX_DEVICE Vector greater(Vector a, const Vector& b) {
#if __CUDA_ARCH__ >= 800
  constexpr bool kInPairs = sizeof(T) == 2;
#else
  constexpr bool kInPairs = false;
#endif
  if constexpr (kInPairs) {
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

template <class T>
REDUX_DEVICE float greatest(const Vector& vector) {
  float values[kPerVector<T>];
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) values[i] = widened<T>(vector, i);
  return combine_tree<Max>(values);
}

}  // namespace redux::cuda
