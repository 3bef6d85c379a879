// Every row operator, written once for the CPU and for CUDA. Each backend supplies a Row:
//
//   max()             of the elements' `x`
//   sum(f)            over f(element), in the fixed order
//   keep(f)           f again, for a backend that would rather store its values than recompute them
//   write(f)          the result's row
//   add_to(which, f)  this row's terms of the gradient of the weight (0) or the bias (1)
//   write_one(value)  the row's one result
//   n(), constant(), row_grad(), target() (negative if the row is ignored), at_column(column)
#pragma once

#include "common/elementary.h"
#include "common/rows/problem.h"

namespace redux::rows {

// A missing weight is 1, and a missing bias -0.0, which change no bit.
struct Element {
  float x, grad, weight, bias;
  int64_t first;  // Its column is `first + place`. Neighbours share `first`.
  int place;

  // In this form, they also share the 64-bit arithmetic.
  REDUX_INLINE bool is_at(int64_t column) const {
    return int(smaller<uint64_t>(column - first, INT32_MAX)) == place;
  }
};

#define REDUX_EACH(value) [=](const Element& e) __attribute__((always_inline)) { return value; }

template <Formula kFormula_, bool kBackward_>
struct Program {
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
  static constexpr int kMostReductions = kNorm && kBackward ? 4 : 2;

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
    int64_t target = -1;
    float g = 0, at_target = 0;
    if constexpr (kFormula == Formula::kCrossEntropy) target = row.target();
    if constexpr (kBackward) g = row.row_grad();
    if (!kBackward && target >= 0) at_target = row.at_column(target);
    const float m = row.max();
    // Only logsumexp's gradient shows the single terms where `m` is not finite. Their sum is NaN.
    constexpr bool kShowsTerms = kFormula == Formula::kLogsumexp && kBackward;
    const auto exp = REDUX_EACH(kShowsTerms ? exp_of(e.x - m) : exp_below(e.x, m));
    const float zero_or_nan = m - m;
    if constexpr (kKeeps) {
      const auto kept = row.keep(exp);
      const float share = 1.0f / (row.sum(kept) + zero_or_nan);
      if constexpr (kFormula == Formula::kSoftmax) {
        row.write(REDUX_EACH(kept(e) * share));
      } else if constexpr (kFormula == Formula::kLogsumexp) {
        const float finite_share = std::isinf(m) ? 1.0f : share;
        row.write(REDUX_EACH(kept(e) * finite_share * g));
      } else {
        // An ignored row gets zeros by a mask, where `?:` would become a branch for each element.
        const uint32_t mask = target < 0 ? 0 : ~0u;
        row.write([=](const Element& e) __attribute__((always_inline)) {
          const float softmax = kept(e) * share, slope = e.is_at(target) ? softmax - 1 : softmax;
          return same_bits<float>(same_bits<uint32_t>(slope * g) & mask);
        });
      }
    } else {
      const float log = log_of(row.sum(exp) + zero_or_nan);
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
      const float total = row.sum(REDUX_EACH(e.grad * e.x));
      row.write(REDUX_EACH((e.grad - total) * e.x));
    } else {
      const float total = row.sum(REDUX_EACH(e.grad));
      row.write(REDUX_EACH(e.grad - exp_of(e.x) * total));
    }
  }

  template <class Row>
  static REDUX_INLINE void variance(Row& row) {
    const float mean = row.sum(REDUX_EACH(e.x)) / row.n(), divisor = row.constant();
    float scale = 0;
    if constexpr (kBackward && kFormula == Formula::kVar) {
      scale = 2.0f * row.row_grad() / divisor;
    } else {
      const float var = row.sum(REDUX_EACH((e.x - mean) * (e.x - mean))) / divisor;
      if constexpr (!kBackward) return row.write_one(kFormula == Formula::kVar ? var : sqrtf(var));
      scale = var == 0 ? 0.0f : row.row_grad() / (divisor * sqrtf(var));
    }
    if constexpr (kBackward) row.write(REDUX_EACH((e.x - mean) * scale));
  }

  template <class Row>
  static REDUX_INLINE void norm(Row& row) {
    constexpr bool kCentres = kFormula == Formula::kLayerNorm;
    float mean = 0;  // Subtracting +0.0 changes no bit, so the compiler drops it.
    if constexpr (kCentres) mean = row.sum(REDUX_EACH(e.x)) / row.n();
    const float squares = row.sum(REDUX_EACH((e.x - mean) * (e.x - mean)));
    const float r = 1.0f / sqrtf(squares / row.n() + row.constant());
    const auto normalized = REDUX_EACH((e.x - mean) * r);
    if constexpr (kBackward) {
      const auto normal = row.keep(normalized);
      const auto scaled = REDUX_EACH(e.grad * e.weight);
      const float along = row.sum(REDUX_EACH(scaled(e) * normal(e))) / row.n();
      float offset = 0;
      if constexpr (kCentres) offset = row.sum(scaled) / row.n();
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
template <class Visit>
auto visit_program(const Rows& rows, Visit visit) -> decltype(visit(Program<Formula{}, false>{})) {
#define REDUX_CASE(formula) \
  case formula:             \
    return rows.backward ? visit(Program<formula, true>{}) : visit(Program<formula, false>{})
  switch (rows.formula) {
    REDUX_CASE(Formula::kSoftmax);
    REDUX_CASE(Formula::kLogSoftmax);
    REDUX_CASE(Formula::kLogsumexp);
    REDUX_CASE(Formula::kCrossEntropy);
    REDUX_CASE(Formula::kVar);
    REDUX_CASE(Formula::kStd);
    REDUX_CASE(Formula::kRmsNorm);
    REDUX_CASE(Formula::kLayerNorm);
  }
#undef REDUX_CASE
  return {};
}

}  // namespace redux::rows
