// The one argument of every reduction kernel, and the addressing that they share.
#pragma once

#include "common/reducers.h"
#include "cuda/packs.cuh"

namespace redux::cuda {

struct ReduceParams : ReducePlan {
  const char* input;
  void* out;
  void* partials;  // [row][piece], of the reducer's accumulator.

  REDUX_DEVICE Span span() const { return {input, input + span_bytes}; }

  template <class Element>
  REDUX_DEVICE const char* row_address(int64_t row) const {
    return input + offset_of(row, geometry.outer_stride, geometry.inner_stride) * sizeof(Element);
  }

  template <class R>
  REDUX_DEVICE void store_result(int64_t row, typename R::Acc total) const {
    const int64_t offset = offset_of(row, geometry.out_outer_stride, geometry.out_inner_stride);
    R::store(out, offset, total, recipe, geometry.length);
  }

  // A row's only piece is its result.
  template <class R>
  REDUX_DEVICE void store_piece(int64_t row, int64_t piece, typename R::Acc total) const {
    if (pieces.count == 1) {
      store_result<R>(row, total);
    } else {
      static_cast<typename R::Acc*>(partials)[row * pieces.count + piece] = total;
    }
  }

  REDUX_DEVICE int64_t piece_length(int64_t piece) const {
    return smaller(pieces.length, geometry.length - piece * pieces.length);
  }

 private:
  REDUX_DEVICE int64_t offset_of(int64_t row, int64_t outer_stride, int64_t inner_stride) const {
    if (geometry.outer == 1) return row * inner_stride;
    const Division place = divide(row, inner);
    return place.quotient * outer_stride + place.remainder * inner_stride;
  }
};

}  // namespace redux::cuda
