// Where a block of linear attention works: 32 columns of one head of one sequence.
//
// The state's columns are independent of each other, so no block needs another's results.
#pragma once

#undef NDEBUG
#include <cassert>

#include "cuda/kernel.cuh"
#include "cuda/recurrence/params.h"

namespace redux::cuda {

using namespace recurrence;

constexpr int kColumns = 32, kMostRows = 256;

// Returns `choose(rows)`, with a constant for the rows that a kernel is compiled for. The kernels
// for 64 and 128 rows take only that many. The other two also take any fewer, at some cost.
template <class Choose>
auto with_rows_for(const Problem& problem, Choose choose) {
  if (problem.rows <= 32) return choose(std::integral_constant<int, 32>{});
  if (problem.rows == 64) return choose(std::integral_constant<int, 64>{});
  if (problem.rows == 128) return choose(std::integral_constant<int, 128>{});
  return choose(std::integral_constant<int, kMostRows>{});
}
template <int kRows>
constexpr bool kIsAlwaysFull = kRows == 64 || kRows == 128;

struct RecurrenceArgs : RecurrenceParams {
  void* buffers[kOffsets + 1];
};

struct Place {
  const RecurrenceArgs& args;
  int sequence, head, first_column;
  int columns;  // How many there are from `first_column` on, which may be more than kColumns.
  int64_t sample, start, end;  // The sequence has this sample's tokens from `start` to `end`.
  bool has_bad_offsets = false;

  // It calls `begin_launch`, since it reads the offsets.
  explicit REDUX_DEVICE Place(const RecurrenceArgs& args) : args(args) {
    const Problem& problem = args.problem;
    const unsigned blocks = ceil_div<unsigned>(problem.columns, kColumns), heads = problem.heads;
    sequence = blockIdx.x / blocks / heads, head = blockIdx.x / blocks % heads;
    first_column = blockIdx.x % blocks * kColumns, columns = problem.columns - first_column;
    sample = sequence, start = 0, end = problem.tokens;
    begin_launch(args);
    if (const auto* const offsets = static_cast<const int64_t*>(args.buffers[kOffsets])) {
      sample = 0, start = offsets[sequence], end = offsets[sequence + 1];
      has_bad_offsets = start < 0 || start > end || end > problem.tokens;
      if (has_bad_offsets) start = end = 0;
    }
  }

  // After an assertion, the compiler no longer trusts a warp to stay together, which slows its
  // shuffles. So this is separate from the constructor.
  REDUX_DEVICE void check_offsets() const {
    assert(!has_bad_offsets && "redux::gated_delta_rule: offsets decrease, or leave the input");
  }

  // Returns how many elements into a tensor of vectors a token's channel lies.
  REDUX_DEVICE int64_t offset_in(Buffer buffer, int64_t token, int channel) const {
    const Vectors& vectors = args.problem.vectors[buffer];
    const unsigned sharing = vectors.sharing_heads;
    return sample * vectors.sample_stride + token * vectors.token_stride +
           (sharing > 1 ? head / sharing : head) * vectors.head_stride +
           channel * vectors.channel_stride;
  }

  template <int kRows>
  REDUX_DEVICE int rows_of_chain(int chain) const {
    return ceil_div(kIsAlwaysFull<kRows> ? kRows : int(args.problem.rows) - chain, kChains);
  }

  // Copies one chain of a column from the initial state, or to the final state.
  template <int kLength>
  REDUX_DEVICE void load_state(float (&elements)[kLength], int chain, int column) const {
#pragma unroll
    for (float& element : elements) element = 0;
    if (!args.buffers[kInitialState]) return;
    in_state<kLength>(kInitialState, args.problem.initial_state, chain, column,
                      [&](int i, const float* address) { elements[i] = *address; });
  }
  template <int kLength>
  REDUX_DEVICE void store_state(const float (&elements)[kLength], int chain, int column) const {
    const Problem& problem = args.problem;
    const int64_t size = problem.rows * problem.columns;
    in_state<kLength>(kFinalState, {problem.heads * size, size, problem.columns, 1}, chain, column,
                      [&](int i, float* address) { *address = elements[i]; });
  }

 private:
  template <int kLength, class Access>
  REDUX_DEVICE void in_state(int buffer, const StateStrides& strides, int chain, int column,
                             Access access) const {
    float* address = static_cast<float*>(args.buffers[buffer]) + sequence * strides.sequence +
                     head * strides.head + chain * strides.row +
                     (first_column + column) * strides.column;
    if (column >= columns) return;
#pragma unroll
    for (int i = 0; i < kLength; ++i, address += kChains * strides.row) {
      if (i < rows_of_chain<kLength * kChains>(chain)) access(i, address);
    }
  }
};

// Adds the chains of a sum, as a binary tree. `chain(index)` returns one of them.
template <class Chain>
REDUX_DEVICE float sum_of_chains(Chain chain) {
  return ((chain(0) + chain(1)) + (chain(2) + chain(3))) +
         ((chain(4) + chain(5)) + (chain(6) + chain(7)));
}

// Calls `work(Tag<T>{})` for one of the three float types that a tensor of vectors may have.
template <class Work>
REDUX_DEVICE void with_type_of(Scalar element, Work work) {
  if (element == Scalar::kF32) return work(Tag<float>{});
  if (element == Scalar::kBF16) return work(Tag<BFloat16>{});
  work(Tag<Half>{});
}

}  // namespace redux::cuda
