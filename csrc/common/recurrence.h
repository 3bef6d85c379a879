// The recurrence of linear attention, as the `cpu` and `cuda` backends both take it.
// torch_reduce_ops/_operators/recurrence/problem.py defines the steps, and native.py packs this.
#pragma once

#include "common/basics.h"

namespace redux::recurrence {

// A sum over the state's rows is made of this many chains of fused multiply-adds. Row k belongs to
// chain k % kChains, and the chains are added as a binary tree.
constexpr int kChains = 8;

enum class Pass : int64_t { kDelta, kPlain, kUpdates, kUpdatesBack, kProbe, kProbeBack };

REDUX_INLINE constexpr bool runs_back(Pass pass) {
  return pass == Pass::kUpdatesBack || pass == Pass::kProbeBack;
}
REDUX_INLINE constexpr bool has_probe(Pass pass) {
  return pass == Pass::kProbe || pass == Pass::kProbeBack;
}
REDUX_INLINE constexpr bool has_beta(Pass pass) { return pass != Pass::kPlain && !has_probe(pass); }
REDUX_INLINE constexpr bool writes_updates(Pass pass) {
  return has_beta(pass) && pass != Pass::kDelta;
}
REDUX_INLINE constexpr bool reads_by_query(Pass pass) {
  return !runs_back(pass) && pass != Pass::kUpdates;
}

// A tensor with a vector for each token and head. A head of it may serve several of the state's.
struct Vectors {
  Scalar element;
  int64_t sharing_heads, sample_stride, token_stride, head_stride, channel_stride;
};

struct StateStrides {
  int64_t sequence, head, row, column;
};

// The launcher's buffers, in this order. The first kVectorBuffers have an entry in `vectors`.
enum Buffer { kQuery, kKey, kProbe, kValue, kG, kBeta, kGrad, kOut, kProbed, kVectorBuffers };
enum { kInitialState = kVectorBuffers, kFinalState, kOffsets };

struct Problem {
  Pass which;
  int64_t sequences, tokens, heads, rows, columns;
  int64_t
      decays_rows;  // Whether g's channels are the state's rows. Otherwise they are its columns.
  double scale;
  Vectors vectors[kVectorBuffers];
  StateStrides initial_state;  // The final state is contiguous.
};

}  // namespace redux::recurrence
