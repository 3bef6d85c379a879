// Linear attention (common/recurrence.h) for sequences of very few tokens, as in decoding.
//
// Reading and writing the state then takes all the time. So each warp holds one chain, and each of
// its lanes one column, which makes every access to a row of the state a whole cache line. Each
// warp also looks after one tensor of vectors: it stages a token's input, or writes its output.
#include "common/decay.h"
#include "common/launcher.h"
#include "cuda/recurrence/place.cuh"

namespace redux::cuda {
namespace {

static_assert(kOut < kChains, "every tensor up to the output needs a warp");

template <int kRows>
__global__ void __launch_bounds__(kChains* kWarp, kRows < kMostRows ? 4 : 2)
    decode_kernel(const __grid_constant__ RecurrenceArgs args) {
  constexpr int kLength = kRows / kChains;
  // A vector for the rows is sorted by chain, so that a warp reads four entries with one load.
  __shared__ alignas(16) float staged[kOut][kRows];
  __shared__ float chains[2][kChains][kColumns];
  const Problem& problem = args.problem;
  const int chain = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Place place(args);
  const int length = place.rows_of_chain<kRows>(chain);
  float state[kLength];
  place.load_state(state, chain, lane);

  const auto own = Buffer(chain);
  const Vectors& vectors = problem.vectors[own];
  const bool is_for_rows = own < kValue || (own == kG && problem.decays_rows);
  const int channels = is_for_rows ? int(problem.rows) : min(place.columns, kColumns);
  int64_t offset =
      place.offset_in(own, place.start, is_for_rows ? lane : place.first_column + lane);

  const auto for_row = [&](Buffer buffer, int i) { return staged[buffer][chain * kLength + i]; };
  const auto share_chain = [&](Buffer buffer) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (i < length) sum = fmaf(for_row(buffer, i), state[i], sum);
    }
    chains[buffer][chain][lane] = sum;
    __syncthreads();
  };
  const auto times_state = [&](Buffer buffer) {
    return sum_of_chains([&](int index) { return chains[buffer][index][lane]; });
  };

  for (int64_t token = place.start; token < place.end; ++token, offset += vectors.token_stride) {
    if (own != kOut && args.buffers[own]) {
      with_type_of(vectors.element, [&](auto tag) {
        using T = typename decltype(tag)::type;
        const T* address = static_cast<const T*>(args.buffers[own]) + offset;
        T elements[kRows / kWarp] = {};
#pragma unroll
        for (int i = 0; i < kRows / kWarp; ++i, address += kWarp * vectors.channel_stride) {
          if (i * kWarp + lane < channels) elements[i] = *address;
        }
#pragma unroll
        for (int i = 0; i < kRows / kWarp; ++i) {
          if (i > 0 && !is_for_rows) break;
          const int row = i * kWarp + lane;
          staged[own][is_for_rows ? row % kChains * kLength + row / kChains : lane] =
              own == kG ? decay_of(elements[i]) : float(elements[i]);
        }
      });
    }
    __syncthreads();

    if (problem.decays_rows) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) state[i] *= for_row(kG, i);
    } else {
#pragma unroll
      for (float& element : state) element *= staged[kG][lane];
    }
    float update = staged[kValue][lane];
    if (problem.which == Pass::kDelta) {
      share_chain(kKey);
      update = (update - times_state(kKey)) * staged[kBeta][lane];
    }
#pragma unroll
    for (int i = 0; i < kLength; ++i) state[i] = fmaf(for_row(kKey, i), update, state[i]);
    share_chain(kQuery);

    if (own == kOut && lane < channels) {
      const float read = times_state(kQuery) * float(problem.scale);
      with_type_of(vectors.element, [&](auto tag) {
        static_cast<typename decltype(tag)::type*>(args.buffers[kOut])[offset] = read;
      });
    }
  }
  place.store_state(state, chain, lane);
  place.check_offsets();
}

const char* launch_decode(const RecurrenceParams& params, void* const* buffers, void* stream) {
  const auto kernel = with_rows_for(params.problem, [](auto rows) { return decode_kernel<rows>; });
  RecurrenceArgs args{params};
  std::memcpy(args.buffers, buffers, sizeof(args.buffers));
  return launch(reinterpret_cast<const void*>(kernel), params.config, &args, stream);
}

const RegisterLauncher launcher("recurrence_decode", unpacking<RecurrenceParams, launch_decode>);

}  // namespace
}  // namespace redux::cuda
