// Every row operator, written once for the CPU and for CUDA as a few passes over one row. The
// operations and their order are those of _operators/rows/formulas.py, which fixes the bits.
//
// A row is a set of elements that are reduced together, and a formula is the operator that is
// applied to each row, such as softmax. The fixed order is the one order of summation that every
// kernel follows (docs/order.md).
//
// Each kernel supplies a Row: a class that holds the data between passes, and has the methods
// below. `f` is a function from an Element to a number.
//
//   max()                         returns the greatest `x` of the row's elements
//   sum(f)                        returns the sum of `f` over the row, in the fixed order
//   cache(f)                      returns a function with the values of `f`. A Row may store them,
//                                 even in place of `x`, rather than compute them again.
//   write(f)                      writes `f` of each element to the result's row
//   write_scalar(value)           writes the row's one result
//   add_parameter_grad(which, f)  adds `f` to the gradient of the weight (0) or the bias (1)
//   any(condition)                returns whether the condition holds for this row, or for another
//                                 row that must make the same passes
//   x_at(column)                  returns one element of the input
//   target()                      returns the row's class, or a negative number if it is ignored
//   row_grad()                    returns the gradient of the row's one result
//   length(), eps_or_divisor()    return those fields of `Rows` (problem.h)
#pragma once

#include "common/elementary.h"
#include "common/rows/problem.h"

namespace redux::rows {

// All that a pass may read at one column of a row. A missing weight is 1, and a missing bias -0.0,
// which change no bit.
template <class Real>
struct ElementOf {
  Real x, grad, weight, bias;
  // The element's column is `base_column + offset`. Neighbouring elements have the same base, so
  // that they can share the 64-bit arithmetic of `is_at`.
  int64_t base_column;
  int offset;

  // Returns whether this element is in `column`. A column before the base wraps round to a huge
  // unsigned difference, which is clamped to INT32_MAX and so equals no offset.
  REDUX_INLINE bool is_at(int64_t column) const {
    return int(smaller<uint64_t>(column - base_column, INT32_MAX)) == offset;
  }
};

using Element = ElementOf<float>;

// Makes a lambda that takes an Element named `element`, and returns the expression `value`.
#define REDUX_LAMBDA(value) \
  [=](const Element& element) __attribute__((always_inline)) { return value; }

// The passes of one formula, either forward or backward, and the traits that a kernel needs to
// know. `Real` is the type of the arithmetic.
template <Formula kFormula_, bool kBackward_, class Real_>
struct Passes {
  using Real = Real_;
  using Element = ElementOf<Real>;
  static constexpr Formula kFormula = kFormula_;
  static constexpr bool kBackward = kBackward_;
  static constexpr bool kSoftmax =
      kFormula == Formula::kSoftmax || kFormula == Formula::kLogSoftmax;
  static constexpr bool kVariance = kFormula == Formula::kVar || kFormula == Formula::kStd;
  static constexpr bool kLayerNorm = kFormula == Formula::kLayerNorm;
  static constexpr bool kNorm = kFormula == Formula::kRmsNorm || kLayerNorm;
  static constexpr bool kReadsBias = kLayerNorm && !kBackward;
  // Whether it reads a gradient for each element. Other backward formulas read one for each row.
  static constexpr bool kReadsGrad = kBackward && (kSoftmax || kNorm);
  // How many parameters get a gradient: the weight, and a layer norm's bias.
  static constexpr int kParameterGrads = !(kNorm && kBackward) ? 0 : kLayerNorm ? 2 : 1;
  // Whether it starts with the row's maximum, and then sums `exp(x - max)`.
  static constexpr bool kTakesMax = !kNorm && !kVariance && !kReadsGrad;
  static constexpr bool kCachesExp = kTakesMax && (kBackward || kFormula == Formula::kSoftmax);
  // Whether it writes a result for each element. Otherwise it writes one for each row.
  static constexpr bool kWritesRow = kBackward || kSoftmax || kNorm;
  // The most calls of `max` and `sum` that it makes for one row.
  static constexpr int kMaxReductions = kVariance || (kNorm && kBackward) ? 4 : 2;

  template <class Row>
  static REDUX_INLINE void run(Row& row) {
    if constexpr (kNorm) {
      norm(row);
    } else if constexpr (kVariance) {
      variance(row);
    } else if constexpr (kSoftmax && kBackward) {
      softmax_backward(row);
    } else {
      exponentials(row);
    }
  }

 private:
  // The formulas that sum `exp(x - max)`: the forward pass of both softmaxes, and both the forward
  // and the backward pass of logsumexp and cross-entropy.
  template <class Row>
  static REDUX_INLINE void exponentials(Row& row) {
    // These loads come first, so that their latency overlaps with the loading of the row.
    decltype(row.target()) target = -1;
    Real row_grad = 0, target_logit = 0;
    if constexpr (kFormula == Formula::kCrossEntropy) target = row.target();
    if constexpr (kBackward) row_grad = row.row_grad();
    if (!kBackward && target >= 0) target_logit = row.x_at(target);
    const Real row_max = row.max();
    // `exp_below(x, max)` is a quicker `exp(x - max)` that needs a finite maximum. If the maximum
    // is not finite, `zero_or_nan` makes the sum NaN, which hides the wrong terms. The exception is
    // logsumexp's gradient, which then leaves out the sum, and so needs the general `exp_of`.
    constexpr bool kShowsTerms = kFormula == Formula::kLogsumexp && kBackward;
    const auto exp =
        REDUX_LAMBDA(kShowsTerms ? exp_of(element.x - row_max) : exp_below(element.x, row_max));
    const Real zero_or_nan = row_max - row_max;
    if constexpr (kCachesExp) {
      const auto cached_exp = row.cache(exp);
      const Real inverse_sum = 1.0f / (row.sum(cached_exp) + zero_or_nan);
      if constexpr (kFormula == Formula::kSoftmax) {
        row.write(REDUX_LAMBDA(cached_exp(element) * inverse_sum));
      } else if constexpr (kFormula == Formula::kLogsumexp) {
        const Real factor = std::isinf(row_max) ? 1.0f : inverse_sum;
        row.write(REDUX_LAMBDA(cached_exp(element) * factor * row_grad));
      } else {
        // An ignored row gets zeros by a mask, where `?:` would become a branch for each element.
        const Bits<Real> mask = target < 0 ? 0 : ~Bits<Real>(0);
        row.write([=](const Element& element) __attribute__((always_inline)) {
          const Real softmax = cached_exp(element) * inverse_sum;
          const Real slope = element.is_at(target) ? softmax - 1 : softmax;
          return same_bits<Real>(same_bits<Bits<Real>>(slope * row_grad) & mask);
        });
      }
    } else {
      const Real log_sum = log_of(row.sum(exp) + zero_or_nan);
      if constexpr (kFormula == Formula::kLogSoftmax) {
        row.write(REDUX_LAMBDA((element.x - row_max) - log_sum));
      } else if constexpr (kFormula == Formula::kLogsumexp) {
        row.write_scalar(std::isinf(row_max) ? row_max : row_max + log_sum);
      } else {
        static_assert(kFormula == Formula::kCrossEntropy);
        row.write_scalar(target < 0 ? 0.0f : -((target_logit - row_max) - log_sum));
      }
    }
  }

  // The backward pass of both softmaxes. Here `x` is the result of the forward pass.
  template <class Row>
  static REDUX_INLINE void softmax_backward(Row& row) {
    if constexpr (kFormula == Formula::kSoftmax) {
      const Real total = row.sum(REDUX_LAMBDA(element.grad * element.x));
      row.write(REDUX_LAMBDA((element.grad - total) * element.x));
    } else {
      const Real total = row.sum(REDUX_LAMBDA(element.grad));
      row.write(REDUX_LAMBDA(element.grad - exp_of(element.x) * total));
    }
  }

  template <class Row, class F>
  static REDUX_INLINE Real mean(Row& row, F f) {
    return row.sum(f) / Real(row.length());
  }

  // Returns the pivot: the number to subtract from a row before its mean is taken. Without it, a
  // large mean would round away the differences between the elements. The pivot is whichever of the
  // row's first, middle and last elements is nearest to zero, or zero if their signs differ. So it
  // is close to a large mean, equals a constant row's value, and is not led astray by two outliers.
  template <class Row>
  static REDUX_INLINE Real pivot_of(const Row& row) {
    const Real first = row.x_at(0), middle = row.x_at(row.length() / 2),
               last = row.x_at(row.length() - 1);
    const Real low = smaller(first, smaller(middle, last)),
               high = -smaller(-first, smaller(-middle, -last));
    // Written as a sum, the pivot is never -0.0, even if a compiler turns `?:` into a minimum.
    return (low > 0 ? low : 0) + (high < 0 ? high : 0);
  }

  // Returns the power of two that brings a row's squares into float32's range, or 1 if they are
  // there already.
  static REDUX_INLINE Real scale_for(Real squares, Real pivot) {
    if constexpr (sizeof(Real) == 8) return 1;
    // With tiny squares and a pivot that is not small, the row is constant.
    const bool is_tiny = squares < 0x1p-80f && std::abs(pivot) < 0x1p-10f;
    return is_tiny ? 0x1p90f : squares < INFINITY ? 1.0f : 0x1p-90f;
  }

  // `var` and `std`, in both directions.
  template <class Row>
  static REDUX_INLINE void variance(Row& row) {
    const Real pivot = pivot_of(row), divisor = row.eps_or_divisor();
    Real shifted_mean = mean(row, REDUX_LAMBDA(element.x - pivot));
    const auto centred = REDUX_LAMBDA((element.x - pivot) - shifted_mean);
    if constexpr (kBackward && kFormula == Formula::kVar) {
      const Real slope = 2 * row.row_grad() / divisor;
      row.write(REDUX_LAMBDA(centred(element) * slope));
    } else {
      Real squares = row.sum(REDUX_LAMBDA(centred(element) * centred(element)));
      const Real scale = scale_for(squares, pivot);
      const auto scaled = REDUX_LAMBDA(element.x * scale - pivot * scale);
      if (sizeof(Real) == 4 && row.any(scale != 1)) {
        shifted_mean = mean(row, scaled);
        squares = row.sum(
            REDUX_LAMBDA((scaled(element) - shifted_mean) * (scaled(element) - shifted_mean)));
      }
      const Real var = squares / divisor;
      if constexpr (kBackward) {
        const Real slope = var == 0 ? 0 : row.row_grad() / (divisor * std::sqrt(var));
        row.write(REDUX_LAMBDA((scaled(element) - shifted_mean) * slope));
      } else {
        const Real unscale = scale == 1 ? 1.0f : scale < 1 ? 0x1p90f : 0x1p-90f;
        row.write_scalar((kFormula == Formula::kVar ? var * unscale : std::sqrt(var)) * unscale);
      }
    }
  }

  template <bool kCache, class Row, class F>
  static REDUX_INLINE auto cache_if(Row& row, F f) {
    if constexpr (kCache) {
      return row.cache(f);
    } else {
      return f;
    }
  }

  // `rms_norm` and `layer_norm`, in both directions.
  template <class Row>
  static REDUX_INLINE void norm(Row& row) {
    // For `rms_norm` these two stay +0.0. Subtracting that changes no bit, so the compiler drops
    // it.
    Real pivot = 0, shifted_mean = 0;
    if constexpr (kLayerNorm) pivot = pivot_of(row);
    const auto shifted = cache_if<(kLayerNorm && kBackward)>(row, REDUX_LAMBDA(element.x - pivot));
    if constexpr (kLayerNorm) shifted_mean = mean(row, shifted);
    const auto centred = REDUX_LAMBDA(shifted(element) - shifted_mean);
    const Real var = mean(row, REDUX_LAMBDA(centred(element) * centred(element)));
    const Real inverse_std = 1 / std::sqrt(var + row.eps_or_divisor());
    const auto normalized = REDUX_LAMBDA(centred(element) * inverse_std);
    if constexpr (kBackward) {
      const auto x_hat = row.cache(normalized);
      const auto weighted_grad = REDUX_LAMBDA(element.grad * element.weight);
      const Real projection = mean(row, REDUX_LAMBDA(weighted_grad(element) * x_hat(element)));
      Real grad_mean = 0;
      if constexpr (kLayerNorm) grad_mean = mean(row, weighted_grad);
      row.add_parameter_grad(/*which=*/0, REDUX_LAMBDA(element.grad * x_hat(element)));
      if constexpr (kLayerNorm) row.add_parameter_grad(/*which=*/1, REDUX_LAMBDA(element.grad));
      row.write(REDUX_LAMBDA(((weighted_grad(element) - grad_mean) - x_hat(element) * projection) *
                             inverse_std));
    } else {
      row.write(REDUX_LAMBDA(kLayerNorm ? normalized(element) * element.weight + element.bias
                                        : normalized(element) * element.weight));
    }
  }
};

// Returns `visit(Passes<...>{})` for the formula and direction that are known only at run time. A
// group norm has a layer norm's passes.
template <class Real = float, class Visit>
auto visit_passes(const Rows& rows, Visit visit)
    -> decltype(visit(Passes<Formula{}, false, Real>{})) {
#define REDUX_CASE(formula)                                     \
  case formula:                                                 \
    return rows.backward ? visit(Passes<formula, true, Real>{}) \
                         : visit(Passes<formula, false, Real>{})
  switch (rows.formula) {
    REDUX_CASE(Formula::kSoftmax);
    REDUX_CASE(Formula::kLogSoftmax);
    REDUX_CASE(Formula::kLogsumexp);
    REDUX_CASE(Formula::kCrossEntropy);
    REDUX_CASE(Formula::kVar);
    REDUX_CASE(Formula::kStd);
    REDUX_CASE(Formula::kRmsNorm);
    case Formula::kGroupNorm:
      REDUX_CASE(Formula::kLayerNorm);
  }
#undef REDUX_CASE
  return {};
}

}  // namespace redux::rows
