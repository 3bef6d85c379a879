// Every row operator, written once for the CPU and for CUDA. Each backend supplies a Row:
//
//   max()             of the elements' `x`
//   sum(f)            over f(element), in the fixed order
//   keep(f)           f again, for a backend that would rather store its values than recompute them
//   write(f)          the result's row
//   add_to(which, f)  this row's terms of the gradient of the weight (0) or the bias (1)
//   write_one(value)  the row's one result
//   any(condition)    true if it holds for this row, or for one that must make the same passes
//   length(), constant(), row_grad(), target() (negative if the row is ignored), at_column(column)
#pragma once

#include "common/elementary.h"
#include "common/rows/problem.h"

namespace redux::rows {

// A missing weight is 1, and a missing bias -0.0, which change no bit.
template <class Real>
struct ElementOf {
  Real x, grad, weight, bias;
  int64_t first;  // Its column is `first + place`. Neighbours share `first`.
  int place;

  // In this form, they also share the 64-bit arithmetic.
  REDUX_INLINE bool is_at(int64_t column) const {
    return int(smaller<uint64_t>(column - first, INT32_MAX)) == place;
  }
};

using Element = ElementOf<float>;

#define REDUX_EACH(value) [=](const Element& e) __attribute__((always_inline)) { return value; }

// `Real` is the type that arithmetic is done in.
template <Formula kFormula_, bool kBackward_, class Real_>
struct Program {
  using Real = Real_;
  using Element = ElementOf<Real>;
  static constexpr Formula kFormula = kFormula_;
  static constexpr bool kBackward = kBackward_;
  static constexpr bool kSoftmax =
      kFormula == Formula::kSoftmax || kFormula == Formula::kLogSoftmax;
  static constexpr bool kVariance = kFormula == Formula::kVar || kFormula == Formula::kStd;
  static constexpr bool kNorm = kFormula == Formula::kRmsNorm || kFormula == Formula::kLayerNorm;
  static constexpr bool kReadsGrad = kBackward && (kSoftmax || kNorm);
  static constexpr int kParameterGrads =
      kNorm && kBackward ? 1 + (kFormula == Formula::kLayerNorm) : 0;
  static constexpr bool kTakesMax = !kNorm && !kVariance && !kReadsGrad;
  static constexpr bool kKeeps = kTakesMax && (kBackward || kFormula == Formula::kSoftmax);
  static constexpr bool kWritesRow = kBackward || kSoftmax || kNorm;
  static constexpr int kMostReductions = kVariance || (kNorm && kBackward) ? 4 : 2;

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
  template <class Row>
  static REDUX_INLINE void exponentials(Row& row) {
    // These loads come first, so that they overlap the row's.
    decltype(row.target()) target = -1;
    Real g = 0, at_target = 0;
    if constexpr (kFormula == Formula::kCrossEntropy) target = row.target();
    if constexpr (kBackward) g = row.row_grad();
    if (!kBackward && target >= 0) at_target = row.at_column(target);
    const Real m = row.max();
    // Only logsumexp's gradient shows the single terms where `m` is not finite. Their sum is NaN.
    constexpr bool kShowsTerms = kFormula == Formula::kLogsumexp && kBackward;
    const auto exp = REDUX_EACH(kShowsTerms ? exp_of(e.x - m) : exp_below(e.x, m));
    const Real zero_or_nan = m - m;
    if constexpr (kKeeps) {
      const auto kept = row.keep(exp);
      const Real share = 1.0f / (row.sum(kept) + zero_or_nan);
      if constexpr (kFormula == Formula::kSoftmax) {
        row.write(REDUX_EACH(kept(e) * share));
      } else if constexpr (kFormula == Formula::kLogsumexp) {
        const Real finite_share = std::isinf(m) ? 1.0f : share;
        row.write(REDUX_EACH(kept(e) * finite_share * g));
      } else {
        // An ignored row gets zeros by a mask, where `?:` would become a branch for each element.
        const Bits<Real> mask = target < 0 ? 0 : ~Bits<Real>(0);
        row.write([=](const Element& e) __attribute__((always_inline)) {
          const Real softmax = kept(e) * share, slope = e.is_at(target) ? softmax - 1 : softmax;
          return same_bits<Real>(same_bits<Bits<Real>>(slope * g) & mask);
        });
      }
    } else {
      const Real log = log_of(row.sum(exp) + zero_or_nan);
      if constexpr (kFormula == Formula::kLogSoftmax) {
        row.write(REDUX_EACH((e.x - m) - log));
      } else if constexpr (kFormula == Formula::kLogsumexp) {
        row.write_one(std::isinf(m) ? m : m + log);
      } else {
        static_assert(kFormula == Formula::kCrossEntropy);
        row.write_one(target < 0 ? 0.0f : -((at_target - m) - log));
      }
    }
  }

  // Here `x` is the forward's result.
  template <class Row>
  static REDUX_INLINE void softmax_backward(Row& row) {
    if constexpr (kFormula == Formula::kSoftmax) {
      const Real total = row.sum(REDUX_EACH(e.grad * e.x));
      row.write(REDUX_EACH((e.grad - total) * e.x));
    } else {
      const Real total = row.sum(REDUX_EACH(e.grad));
      row.write(REDUX_EACH(e.grad - exp_of(e.x) * total));
    }
  }

  template <class Row, class F>
  static REDUX_INLINE Real mean(Row& row, F f) {
    return row.sum(f) / Real(row.length());
  }

  // A mean that is large beside the spread would lose the spread's digits to its own rounding. So a
  // row is first moved by this number: of its first, middle and last elements the one nearest to
  // zero, or zero if their signs differ. That is close to a large mean, equal to a constant row,
  // and not led astray by two outliers.
  template <class Row>
  static REDUX_INLINE Real pivot_of(const Row& row) {
    const Real first = row.at_column(0), middle = row.at_column(row.length() / 2),
               last = row.at_column(row.length() - 1);
    const Real low = smaller(first, smaller(middle, last)),
               high = -smaller(-first, smaller(-middle, -last));
    // As a sum it is never -0.0, even where a compiler turns a choice into a minimum.
    return (low > 0 ? low : 0) + (high < 0 ? high : 0);
  }

  // The power of two that brings a row's squares into float32's range: 1 if they are there already.
  static REDUX_INLINE Real scale_for(Real squares, Real pivot) {
    if constexpr (sizeof(Real) == 8) return 1;
    // With tiny squares and a pivot that is not small, the row is constant.
    const bool is_tiny = squares < 0x1p-80f && std::abs(pivot) < 0x1p-10f;
    return is_tiny ? 0x1p90f : squares < INFINITY ? 1.0f : 0x1p-90f;
  }

  template <class Row>
  static REDUX_INLINE void variance(Row& row) {
    const Real pivot = pivot_of(row), divisor = row.constant();
    Real offset = mean(row, REDUX_EACH(e.x - pivot));
    const auto centred = REDUX_EACH((e.x - pivot) - offset);
    if constexpr (kBackward && kFormula == Formula::kVar) {
      const Real slope = 2 * row.row_grad() / divisor;
      row.write(REDUX_EACH(centred(e) * slope));
    } else {
      Real squares = row.sum(REDUX_EACH(centred(e) * centred(e)));
      const Real scale = scale_for(squares, pivot);
      const auto moved = REDUX_EACH(e.x * scale - pivot * scale);
      if (sizeof(Real) == 4 && row.any(scale != 1)) {
        offset = mean(row, moved);
        squares = row.sum(REDUX_EACH((moved(e) - offset) * (moved(e) - offset)));
      }
      const Real var = squares / divisor;
      if constexpr (kBackward) {
        const Real slope = var == 0 ? 0 : row.row_grad() / (divisor * std::sqrt(var));
        row.write(REDUX_EACH((moved(e) - offset) * slope));
      } else {
        const Real unscale = scale == 1 ? 1.0f : scale < 1 ? 0x1p90f : 0x1p-90f;
        row.write_one((kFormula == Formula::kVar ? var * unscale : std::sqrt(var)) * unscale);
      }
    }
  }

  template <bool kKeep, class Row, class F>
  static REDUX_INLINE auto keep_if(Row& row, F f) {
    if constexpr (kKeep) {
      return row.keep(f);
    } else {
      return f;
    }
  }

  template <class Row>
  static REDUX_INLINE void norm(Row& row) {
    constexpr bool kCentres = kFormula == Formula::kLayerNorm;
    Real pivot = 0, shift = 0;  // Subtracting +0.0 changes no bit, so the compiler drops it.
    if constexpr (kCentres) pivot = pivot_of(row);
    const auto moved = keep_if < kCentres && kBackward > (row, REDUX_EACH(e.x - pivot));
    if constexpr (kCentres) shift = mean(row, moved);
    const auto centred = REDUX_EACH(moved(e) - shift);
    const Real r = 1 / std::sqrt(mean(row, REDUX_EACH(centred(e) * centred(e))) + row.constant());
    const auto normalized = REDUX_EACH(centred(e) * r);
    if constexpr (kBackward) {
      const auto normal = row.keep(normalized);
      const auto scaled = REDUX_EACH(e.grad * e.weight);
      const Real along = mean(row, REDUX_EACH(scaled(e) * normal(e)));
      Real offset = 0;
      if constexpr (kCentres) offset = mean(row, scaled);
      row.add_to(0, REDUX_EACH(e.grad * normal(e)));
      if constexpr (kCentres) row.add_to(1, REDUX_EACH(e.grad));
      row.write(REDUX_EACH(((scaled(e) - offset) - normal(e) * along) * r));
    } else {
      row.write(
          REDUX_EACH(kCentres ? normalized(e) * e.weight + e.bias : normalized(e) * e.weight));
    }
  }
};

// Returns `visit(Program<...>{})`.
template <class Real = float, class Visit>
auto visit_program(const Rows& rows, Visit visit)
    -> decltype(visit(Program<Formula{}, false, Real>{})) {
#define REDUX_CASE(formula)                                      \
  case formula:                                                  \
    return rows.backward ? visit(Program<formula, true, Real>{}) \
                         : visit(Program<formula, false, Real>{})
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
