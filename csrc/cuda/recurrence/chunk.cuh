// How a chunk of tokens lies in shared memory, where the movers and the workers of prefill.cu meet.
#pragma once

#include "cuda/recurrence/place.cuh"

namespace redux::cuda {

// A vector with an entry for each row. A worker reads four rows of its chain with one load. A gap
// after every 32 rows spreads the movers' stores over all banks.
template <int kRows>
struct alignas(16) RowVector {
  static constexpr int kWidth = kRows;
  float entries[kRows / 32][36];

  REDUX_DEVICE void store(int row, const float (&values)[4]) {
    float* const first = &entries[row / 32][row % kChains * 4 + row / kChains % 4];
    first[0] = values[0], first[4] = values[1], first[8] = values[2], first[12] = values[3];
  }
  REDUX_DEVICE void load(int chain, float (&factors)[kRows / kChains]) const {
#pragma unroll
    for (int i = 0; i < kRows / 32; ++i) {
      const float4 four = *reinterpret_cast<const float4*>(&entries[i][chain * 4]);
      memcpy(factors + 4 * i, &four, sizeof(four));
    }
  }
};

// A vector with an entry for each column. Workers access it in pairs, and movers in quads.
struct alignas(16) ColumnVector {
  static constexpr int kWidth = kColumns;
  float entries[kColumns];

  REDUX_DEVICE void store(int column, const float (&values)[4]) {
    at<float4>(column) = {values[0], values[1], values[2], values[3]};
  }
  REDUX_DEVICE float4 total(int column) { return at<float4>(column); }
  REDUX_DEVICE float2 pair(int column) { return at<float2>(column); }
  // The workers of all chains have the same values, so one of them stores those.
  REDUX_DEVICE void store(int chain, int column, float2 values) {
    if (chain == 0) at<float2>(column) = values;
  }

  template <class T>
  REDUX_DEVICE T& at(int column) {
    return *reinterpret_cast<T*>(entries + column);
  }
};

// One number that serves all the columns.
struct Number {
  static constexpr int kWidth = 1;
  float number;

  REDUX_DEVICE void store(int /*column*/, const float (&values)[1]) { number = values[0]; }
  REDUX_DEVICE float2 pair(int /*column*/) const { return {number, number}; }
};

// A sum over the rows for each column, whose chains are still to be added. Neighbouring chains have
// their columns in different orders, which spreads a warp's stores over all banks.
struct Chains {
  ColumnVector chains[kChains];

  REDUX_DEVICE void store(int chain, int column, float2 sums) {
    chains[chain].at<float2>(column ^ chain % 4 * 8) = sums;
  }
  REDUX_DEVICE float4 total(int column) {
    float4 quads[kChains];
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain)
      quads[chain] = chains[chain].at<float4>(column ^ chain % 4 * 8);
    return {sum_of_chains([&](int i) { return quads[i].x; }),
            sum_of_chains([&](int i) { return quads[i].y; }),
            sum_of_chains([&](int i) { return quads[i].z; }),
            sum_of_chains([&](int i) { return quads[i].w; })};
  }
};

// What one pass keeps of a token. With kDecaysChannels, g has more than one number for a head. The
// passes with a probe run on the transposed state, so those are then for its columns.
template <Pass kWhich, int kRowCount, bool kDecaysChannels>
struct StagedToken {
  static constexpr Pass kPass = kWhich;
  static constexpr int kRows = kRowCount;
  static constexpr bool kDecaysRows = kDecaysChannels && !has_probe(kPass);
  static constexpr bool kHasQuery = kPass != Pass::kUpdates;
  static constexpr bool kHasOut = kPass != Pass::kProbeBack;
  static constexpr bool kHasProbed = has_probe(kPass) || writes_updates(kPass);

  struct Absent {};
  template <bool kIsPresent, class Vector>
  using Optional = std::conditional_t<kIsPresent, Vector, Absent>;
  using Result = std::conditional_t<writes_updates(kPass), ColumnVector, Chains>;
  using Decays = std::conditional_t<kDecaysRows, RowVector<kRows>, ColumnVector>;

  RowVector<kRows> key;
  Optional<kHasQuery, RowVector<kRows>> query;
  Optional<has_probe(kPass), RowVector<kRows>> probe;
  ColumnVector value;
  Optional<runs_back(kPass), ColumnVector> grad;  // It includes the scale.
  Optional<kHasOut, Result> out;
  Optional<kHasProbed, Result> probed;
  std::conditional_t<kDecaysChannels, Decays, Number> decay;
  Number beta;
};

// A block has two chunks, and every GPU since sm_80 lets it have this much shared memory. An H100
// then holds two blocks on a multiprocessor.
constexpr int kMostSharedBytes = 99 << 10;

template <class Token>
constexpr int kTokensOfAChunk = smaller<int>(kMostSharedBytes / 2 / sizeof(Token) / 4 * 4, 32);

}  // namespace redux::cuda
