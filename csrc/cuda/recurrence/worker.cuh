// The arithmetic of prefill.cu: one thread's part of the state, and its steps through a chunk.
//
// A worker holds two columns of one chain, which is every eighth row. A sum over the rows is
// therefore a chain in each worker, and then a tree across eight lanes. A warp has four pairs of
// columns. Shared memory serves a wide load faster if neighbouring lanes want the same address, so
// the bits of the chain and of the pair alternate:
//
//   bit of the lane   4      3      2     1      0
//   belongs to the    chain  chain  pair  chain  pair
#pragma once

#include "cuda/recurrence/chunk.cuh"

namespace redux::cuda {

constexpr int kWorkers = kChains * kColumns / 2;

template <class Token>
class Worker {
  static constexpr Pass kPass = Token::kPass;
  static constexpr int kLength = Token::kRows / kChains;

  // This worker's entries of a token's vectors.
  struct Factors {
    float query[kLength], key[kLength], probe[kLength], row_decays[kLength];
    float2 decay, value, grad;
    float beta;
  };

  const Place& place;
  const int chain = (threadIdx.x >> 1 & 1) | (threadIdx.x >> 2 & 6);
  const int column = 2 * (threadIdx.x / kWarp * 4 + (threadIdx.x >> 1 & 2) + (threadIdx.x & 1));
  const int length = place.rows_of_chain<Token::kRows>(chain);
  float left[kLength], right[kLength];  // The two columns.

 public:
  explicit REDUX_DEVICE Worker(const Place& place) : place(place) {
    place.load_state(left, chain, column), place.load_state(right, chain, column + 1);
  }
  REDUX_DEVICE void store_state() const {
    place.store_state(left, chain, column), place.store_state(right, chain, column + 1);
  }

  // Takes at least one token. The compiler would not move a token's loads ahead of the previous
  // token's stores, so they are written that way.
  REDUX_DEVICE void run(Token* token, int tokens) {
    Factors factors = factors_of(*token);
#pragma unroll(kIsAlwaysFull<Token::kRows> ? 3 : 2)
    for (; tokens > 1; --tokens, ++token) {
      const Factors next = factors_of(token[1]);
      step(*token, factors);
      factors = next;
    }
    step(*token, factors);
  }

 private:
  REDUX_DEVICE Factors factors_of(Token& token) const {
    Factors factors;
    token.key.load(chain, factors.key), factors.value = token.value.pair(column);
    if constexpr (Token::kHasQuery) token.query.load(chain, factors.query);
    if constexpr (has_probe(kPass)) token.probe.load(chain, factors.probe);
    if constexpr (has_beta(kPass)) factors.beta = token.beta.number;
    if constexpr (runs_back(kPass)) factors.grad = token.grad.pair(column);
    if constexpr (Token::kDecaysRows) {
      token.decay.load(chain, factors.row_decays);
    } else {
      factors.decay = token.decay.pair(column);
    }
    return factors;
  }

  REDUX_DEVICE void step(Token& token, const Factors& factors) {
    runs_back(kPass) ? add_outer(factors.query, factors.grad) : decay(factors);
    float2 probed, update = factors.value;
    if constexpr (has_probe(kPass)) probed = times_state(factors.probe);
    if constexpr (has_beta(kPass)) {
      const float2 recalled = times_state(factors.key);
      probed = {update.x - across_chains(recalled.x), update.y - across_chains(recalled.y)};
      update = {probed.x * factors.beta, probed.y * factors.beta};
    }
    add_outer(factors.key, update);
    if constexpr (Token::kHasOut)
      token.out.store(chain, column, reads_by_query(kPass) ? times_state(factors.query) : update);
    if constexpr (Token::kHasProbed) token.probed.store(chain, column, probed);
    if constexpr (runs_back(kPass)) decay(factors);
  }

  REDUX_DEVICE void decay(const Factors& factors) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      left[i] *= Token::kDecaysRows ? factors.row_decays[i] : factors.decay.x;
      right[i] *= Token::kDecaysRows ? factors.row_decays[i] : factors.decay.y;
    }
  }

  REDUX_DEVICE void add_outer(const float (&vector)[kLength], float2 pair) {
#pragma unroll
    for (int i = 0; i < kLength; ++i)
      left[i] = fmaf(vector[i], pair.x, left[i]), right[i] = fmaf(vector[i], pair.y, right[i]);
  }

  // Returns this worker's chain of `vector @ state`.
  REDUX_DEVICE float2 times_state(const float (&vector)[kLength]) const {
    float2 sums{};
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (i < length) sums = {fmaf(vector[i], left[i], sums.x), fmaf(vector[i], right[i], sums.y)};
    }
    return sums;
  }

  // Adds the chains as a tree. The update waits for this, so the last two levels shuffle at once.
  static REDUX_DEVICE float across_chains(float sum) {
    const auto other = [&](int lanes) { return __shfl_xor_sync(~0u, sum, lanes); };
    sum += other(2);
    return (sum + other(8)) + (other(16) + other(24));
  }
};

}  // namespace redux::cuda
