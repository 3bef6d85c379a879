// The arguments of the row operators' kernels, and the numbers that a formula has for each row.
#pragma once

#include "cuda/kernel.cuh"
#include "cuda/rows/params.h"

namespace redux::cuda {

constexpr int kMaxRowThreads = 512;

struct RowsArgs : RowsParams {
  rows::Buffers at;
};

struct ColumnsArgs : ColumnsParams {
  rows::Buffers at;
};

template <class Visit>
REDUX_DEVICE void visit_float(Scalar dtype, Visit visit) {
  if (dtype == Scalar::kF32) return visit(float{});
  if (dtype == Scalar::kF16) return visit(Half{});
  visit(BFloat16{});
}

class RowScalars {
 public:
  REDUX_DEVICE float n() const { return float(p_.length); }
  REDUX_DEVICE float constant() const { return float(p_.constant); }
  REDUX_DEVICE float row_grad() const { return at_.row_grad[index_]; }

  REDUX_DEVICE int64_t target() const {
    const int64_t target = at_.target[index_];
    if (target == p_.ignore_index) return -1;
    if (target >= 0 && target < p_.length) return target;
    if (leads_ && present_)
      __assert_fail("redux::cross_entropy: a target is out of bounds", __FILE__, __LINE__, "");
    return -1;
  }

  REDUX_DEVICE void write_one(float value) const {
    if (!leads_ || !present_) return;
    visit_float(p_.result,
                [&](auto zero) { static_cast<decltype(zero)*>(at_.out)[index_] = value; });
  }

 protected:
  REDUX_DEVICE RowScalars(const rows::Rows& p, const rows::Buffers& at) : p_(p), at_(at) {}

  // Spare threads repeat the last row, so that all reach each shuffle and barrier.
  REDUX_DEVICE void select_row(int64_t wanted) {
    present_ = wanted < p_.count, index_ = present_ ? wanted : p_.count - 1;
  }

  const rows::Rows& p_;
  const rows::Buffers& at_;
  int64_t index_;
  bool present_, leads_;  // One thread leads each row.
};

}  // namespace redux::cuda
