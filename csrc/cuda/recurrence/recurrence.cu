// The recurrence of linear attention (common/recurrence.h), with the state in registers.
//
// The state's columns are independent of each other. A block takes 32 columns of one head of one
// sequence through all its tokens. A thread holds two columns of one chain, which is every eighth
// row, so a sum over the rows is a chain in each thread and then a tree across eight lanes:
//
//   lane   0  1  2  3 | 4  5  6  7 | ... | 28 29 30 31
//   chain  0  0  0  0 | 1  1  1  1 | ... |  7  7  7  7
//   pair   0  1  2  3 | 0  1  2  3 | ... |  0  1  2  3      a warp has four pairs of columns
//
// The inputs of a chunk of tokens lie in shared memory, while those of the next are being fetched
// (staging.cuh). A token's update must wait for the shuffles of its sum. The previous token's
// result is computed meanwhile, since nothing depends on that.
#undef NDEBUG
#include <cassert>

#include "common/decay.h"
#include "common/launcher.h"
#include "cuda/recurrence/params.h"
#include "cuda/recurrence/staging.cuh"

namespace redux::cuda {
namespace {

using namespace recurrence;

constexpr int kColumns = 32, kPairsOfAWarp = kWarp / kChains;
// The kernel for this many rows also takes every number of rows that has no kernel of its own.
constexpr int kMostRows = 256;

struct RecurrenceArgs : RecurrenceParams {
  void* buffers[kOffsets + 1];
};

// A sum over the rows for each token and column, with two levels of its tree still to be added.
template <int kTokens>
struct PartialSums {
  float quarters[1 + kTokens][4][kColumns];  // Entry 0 takes the token before a chunk.

  // Each quarter has its columns in another order, which spreads a warp's stores over all banks.
  REDUX_DEVICE float& at(int token, int quarter, int column) {
    return quarters[1 + token][quarter][column ^ 8 * quarter];
  }

  REDUX_DEVICE void store(int token, int chain, int column, float2 sums) {
    const bool is_odd = chain & 1;
    const float other = __shfl_xor_sync(~0u, is_odd ? sums.x : sums.y, kPairsOfAWarp);
    at(token, chain / 2, column + is_odd) = (is_odd ? sums.y : sums.x) + other;
  }
  REDUX_DEVICE float total(int token, int column) {
    return (at(token, 0, column) + at(token, 1, column)) +
           (at(token, 2, column) + at(token, 3, column));
  }
  // A value that is complete already takes the place of the first quarter.
  REDUX_DEVICE float& whole(int token, int column) { return at(token, 0, column); }
};

// One thread's part of the state.
template <int kRows>
struct State {
  static constexpr int kLength = kRows / kChains;
  float2 elements[kLength];
  int chain, rows;

  // Where a row lies in a staged vector, so that a thread reads four of its rows with one load.
  static REDUX_DEVICE int place_of(int row) {
    return row / 32 * 32 + row % kChains * 4 + row / kChains % 4;
  }

  // Calls `work(index, factor)` for each of the thread's rows, with its entry of a staged vector.
  template <class Work>
  REDUX_DEVICE void for_each(const float* vector, Work work) const {
#pragma unroll
    for (int first = 0; first < kLength; first += 4) {
      if (kRows == kMostRows && first * kChains >= rows) break;
      const float4 four = *reinterpret_cast<const float4*>(vector + first * kChains + chain * 4);
      const float factors[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) work(first + i, factors[i]);
    }
  }

  REDUX_DEVICE bool has(int index) const {
    return kRows < kMostRows || index * kChains + chain < rows;
  }

  // Returns this thread's chain of `vector @ state`.
  REDUX_DEVICE float2 sum(const float* vector) const {
    float2 sums{};
    for_each(vector, [&](int i, float factor) {
      if (has(i)) sums = {fmaf(factor, elements[i].x, sums.x), fmaf(factor, elements[i].y, sums.y)};
    });
    return sums;
  }

  REDUX_DEVICE void add_outer(const float* vector, float2 pair) {
    for_each(vector, [&](int i, float factor) {
      elements[i] = {fmaf(factor, pair.x, elements[i].x), fmaf(factor, pair.y, elements[i].y)};
    });
  }

  template <bool kDecaysRows>
  REDUX_DEVICE void decay(const float* decays, int column) {
    if constexpr (kDecaysRows) {
      for_each(decays,
               [&](int i, float factor) { elements[i].x *= factor, elements[i].y *= factor; });
    } else {
      const float2 pair = *reinterpret_cast<const float2*>(decays + column);
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (kRows == kMostRows && i % 4 == 0 && i * kChains >= rows) break;
        elements[i].x *= pair.x, elements[i].y *= pair.y;
      }
    }
  }

  // Calls `access(element pair, address)` for each of the thread's rows of a state in memory.
  template <class Access>
  REDUX_DEVICE void in_memory(float* first_row, int64_t row_stride, Access access) {
    float* address = first_row + chain * row_stride;
#pragma unroll
    for (int i = 0; i < kLength; ++i, address += kChains * row_stride) {
      if (has(i)) access(elements[i], address);
    }
  }
};

REDUX_DEVICE float2 sum_of_chains(float2 sums) {
#pragma unroll
  for (int distance = kPairsOfAWarp; distance < kWarp; distance *= 2) {
    sums.x += __shfl_xor_sync(~0u, sums.x, distance);
    sums.y += __shfl_xor_sync(~0u, sums.y, distance);
  }
  return sums;
}

// Loads or stores a thread's part of a state. `columns` counts those from the thread's first on.
template <bool kStores, int kRows>
REDUX_DEVICE void transfer(State<kRows>& state, float* first, const StateStrides& strides,
                           int columns) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(first) % 8 == 0 && strides.row % 2 == 0;
  if (columns >= 2 && strides.column == 1 && is_aligned) {
    state.in_memory(first, strides.row, [](float2& pair, float* address) {
      float2& stored = *reinterpret_cast<float2*>(address);
      (kStores ? stored : pair) = kStores ? pair : stored;
    });
  } else {
    state.in_memory(first, strides.row, [&](float2& pair, float* address) {
      if (columns >= 1) (kStores ? *address : pair.x) = kStores ? pair.x : *address;
      address += strides.column;
      if (columns >= 2) (kStores ? *address : pair.y) = kStores ? pair.y : *address;
    });
  }
}

// Decoding is limited by memory, and needs three blocks on a multiprocessor to keep that busy. The
// gradients' passes gain more from further registers.
template <Pass kPass, int kRows, bool kDecaysRows>
__global__ void __launch_bounds__(kRecurrenceThreads,
                                  kRows < kMostRows && kPass <= Pass::kPlain ? 3 : 2)
    recurrence_kernel(const __grid_constant__ RecurrenceArgs args) {
  constexpr int kTokens = kRows == kMostRows ? 8 : 16, kDecays = kDecaysRows ? kRows : kColumns;
  constexpr bool kRunsBack = runs_back(kPass), kHasQuery = kPass != Pass::kUpdates;
  constexpr bool kHasProbed = has_probe(kPass) || writes_updates(kPass);
  __shared__ alignas(16) float queries[kTokens][kRows], keys[kTokens][kRows],
      probes[kTokens][kRows];
  __shared__ alignas(16) float decays[kTokens][kDecays];
  __shared__ alignas(16) float values[kTokens][kColumns], betas[kTokens][kColumns],
      grads[kTokens][kColumns];
  __shared__ PartialSums<kTokens> outs, probed;

  const Problem& problem = args.problem;
  const int blocks = ceil_div<int64_t>(problem.columns, kColumns), heads = problem.heads;
  const int first_column = blockIdx.x % blocks * kColumns, head = blockIdx.x / blocks % heads;
  const int sequence = blockIdx.x / blocks / heads, lane = threadIdx.x % kWarp;
  const int column = 2 * (threadIdx.x / kWarp * kPairsOfAWarp + lane % kPairsOfAWarp);
  const int rows = kRows == kMostRows ? problem.rows : kRows;
  const int columns = problem.columns - first_column;
  const float scale = problem.scale;
  begin_launch(args);

  const auto* const offsets = static_cast<const int64_t*>(args.buffers[kOffsets]);
  const int64_t start = offsets ? offsets[sequence] : 0;
  const int64_t end = offsets ? offsets[sequence + 1] : problem.tokens;
  assert(0 <= start && start <= end && end <= problem.tokens &&
         "redux::gated_delta_rule: offsets decrease, or leave the input");
  const Walk walk{offsets ? 0 : sequence, kRunsBack ? end - 1 : start, kRunsBack ? -1 : 1};

  State<kRows> state{{}, lane / kPairsOfAWarp, rows};
  const auto state_in = [&](int buffer, const StateStrides& strides) {
    return static_cast<float*>(args.buffers[buffer]) + sequence * strides.sequence +
           head * strides.head + (first_column + column) * strides.column;
  };
  if (args.buffers[kInitialState]) {
    transfer<false>(state, state_in(kInitialState, problem.initial_state), problem.initial_state,
                    columns - column);
  }

#define REDUX_AT(buffer, channel) problem.vectors[buffer], args.buffers[buffer], walk, head, channel
  Input<kRows, kTokens> query(REDUX_AT(kQuery, 0)), key(REDUX_AT(kKey, 0)),
      probe(REDUX_AT(kProbe, 0));
  Input<kDecays, kTokens> g(REDUX_AT(kG, kDecaysRows ? 0 : first_column));
  Input<kColumns, kTokens> value(REDUX_AT(kValue, first_column)),
      beta(REDUX_AT(kBeta, first_column));
  Input<kColumns, kTokens> grad(REDUX_AT(kGrad, first_column));
  Output<kColumns, kTokens> out(REDUX_AT(kOut, first_column)),
      probed_out(REDUX_AT(kProbed, first_column));
#undef REDUX_AT
  const auto pair_at = [&](const float* vector) {
    return *reinterpret_cast<const float2*>(vector + column);
  };

  // Each round fetches a chunk, computes the one before it, and then stages what it has fetched.
  int tokens = 0;
  for (int64_t unfetched = end - start; unfetched > 0 || tokens > 0; unfetched -= tokens) {
    const int next_tokens = unfetched < kTokens ? unfetched : kTokens;
    if (next_tokens) {
      if constexpr (kHasQuery) query.fetch(next_tokens, rows);
      if constexpr (has_probe(kPass)) probe.fetch(next_tokens, rows);
      if constexpr (has_beta(kPass)) beta.fetch(next_tokens, columns);
      if constexpr (kRunsBack) grad.fetch(next_tokens, columns);
      key.fetch(next_tokens, rows), value.fetch(next_tokens, columns);
      g.fetch(next_tokens, kDecaysRows ? rows : columns);
    }

#pragma unroll(kRows == kMostRows ? 1 : 2)
    for (int token = 0; token < tokens; ++token) {
      const State<kRows> previous = state;
      if constexpr (kRunsBack) {
        state.add_outer(queries[token], pair_at(grads[token]));
      } else {
        state.template decay<kDecaysRows>(decays[token], column);
      }
      float2 update = pair_at(values[token]);
      if constexpr (has_probe(kPass))
        probed.store(token, state.chain, column, state.sum(probes[token]));
      if constexpr (has_beta(kPass)) {
        const float2 chain = state.sum(keys[token]), strength = pair_at(betas[token]);
        float2 read{};
        if constexpr (kPass == Pass::kDelta) read = previous.sum(queries[max(token - 1, 0)]);
        const float2 recalled = sum_of_chains(chain);
        const float2 error{update.x - recalled.x, update.y - recalled.y};
        update = {error.x * strength.x, error.y * strength.y};
        state.add_outer(keys[token], update);
        if constexpr (kPass == Pass::kDelta) {
          outs.store(token - 1, state.chain, column, read);
        } else if (state.chain == 0) {
          outs.whole(token, column) = update.x, outs.whole(token, column + 1) = update.y;
          probed.whole(token, column) = error.x, probed.whole(token, column + 1) = error.y;
        }
      } else {
        state.add_outer(keys[token], update);
        if constexpr (!kRunsBack) outs.store(token, state.chain, column, state.sum(queries[token]));
      }
      if constexpr (kRunsBack) state.template decay<kDecaysRows>(decays[token], column);
    }
    if (tokens) {
      if constexpr (kPass == Pass::kDelta)
        outs.store(tokens - 1, state.chain, column, state.sum(queries[tokens - 1]));
      __syncthreads();
      if constexpr (kPass != Pass::kProbeBack) {
        out.write(tokens, columns, [&](int token, int at) {
          return writes_updates(kPass) ? outs.whole(token, at) : outs.total(token, at) * scale;
        });
      }
      if constexpr (kHasProbed) {
        probed_out.write(tokens, columns, [&](int token, int at) {
          return writes_updates(kPass) ? probed.whole(token, at) : probed.total(token, at);
        });
      }
    }

    if ((tokens = next_tokens)) {
      const auto same = [](auto number) { return number; };
      const auto by_chain = [](int row) { return State<kRows>::place_of(row); };
      if constexpr (kHasQuery) query.stage(queries, tokens, by_chain, same);
      if constexpr (has_probe(kPass)) probe.stage(probes, tokens, by_chain, same);
      if constexpr (has_beta(kPass)) beta.stage(betas, tokens, same, same);
      if constexpr (kRunsBack) grad.stage(grads, tokens, same, [&](float x) { return x * scale; });
      key.stage(keys, tokens, by_chain, same), value.stage(values, tokens, same, same);
      g.stage(
          decays, tokens, [&](int channel) { return kDecaysRows ? by_chain(channel) : channel; },
          [](float log) { return decay_of(log); });
      __syncthreads();
    }
  }

  const int64_t size = problem.rows * problem.columns;
  const StateStrides contiguous{heads * size, size, problem.columns, 1};
  transfer<true>(state, state_in(kFinalState, contiguous), contiguous, columns - column);
}

template <Pass kPass, bool kDecaysRows>
const void* kernel_for_rows(int64_t rows) {
  return reinterpret_cast<const void*>(rows == 64 ? recurrence_kernel<kPass, 64, kDecaysRows>
                                       : rows == 128
                                           ? recurrence_kernel<kPass, 128, kDecaysRows>
                                           : recurrence_kernel<kPass, kMostRows, kDecaysRows>);
}

// The passes with a probe run on the transposed state, so their decay is never one for each row.
template <Pass kPass>
const void* kernel_for(const Problem& problem) {
  return problem.decays_rows ? kernel_for_rows<kPass, !has_probe(kPass)>(problem.rows)
                             : kernel_for_rows<kPass, false>(problem.rows);
}

const char* launch_recurrence(const RecurrenceParams& params, void* const* buffers, void* stream) {
  constexpr const void* (*kByPass[])(const Problem&) = {
      kernel_for<Pass::kDelta>,       kernel_for<Pass::kPlain>, kernel_for<Pass::kUpdates>,
      kernel_for<Pass::kUpdatesBack>, kernel_for<Pass::kProbe>, kernel_for<Pass::kProbeBack>};
  RecurrenceArgs args{params};
  std::memcpy(args.buffers, buffers, sizeof(args.buffers));
  return launch(kByPass[int(params.problem.which)](params.problem), params.config, &args, stream);
}

const RegisterLauncher launcher("recurrence", unpacking<RecurrenceParams, launch_recurrence>);

}  // namespace
}  // namespace redux::cuda
