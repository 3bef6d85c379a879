// The work of the movers in prefill.cu. They bring the inputs of a chunk of tokens from global
// memory to shared memory, as float32, and take the results back.
//
// A mover handles a *quad* with each access, which is four neighbouring channels of one token. The
// planner sees to it that every quad is whole, contiguous and aligned. Inputs come in two steps, so
// that their loads are in flight for a whole round: `fetch` loads the bits into registers, and
// `stage` later converts them.
#pragma once

#include <array>

#include "cuda/recurrence/place.cuh"

namespace redux::cuda {

constexpr int kMovers = 128;

// Returns the float32 value of an element whose bits are in the low end of `bits`.
REDUX_DEVICE float value_of(uint32_t bits, Scalar element) {
  if (element == Scalar::kF16) return float(Half(uint16_t(bits), Half::from_bits()));
  return __uint_as_float(element == Scalar::kBF16 ? bits << 16 : bits);
}

// One mover's part of a tensor, of which a chunk has kTokens tokens and kWidth channels. A width of
// 1 is for a tensor with one number for each head, which has no quads.
template <int kWidth, int kTokens>
class Stream {
  static constexpr int kMoversOfAToken = ceil_div(kWidth, 4);
  static constexpr int kTokensAtATime = kMovers / kMoversOfAToken;
  static constexpr int kAccesses = ceil_div(kTokens, kTokensAtATime);

  const int first_token = threadIdx.x % kMovers / kMoversOfAToken;
  const int channel = threadIdx.x % kMoversOfAToken * 4;
  const Scalar element;
  const bool exists;
  int64_t token_bytes;
  char* next;  // This mover's first access in the next chunk.
  uint32_t bits[kAccesses][4] = {};

 public:
  // The chunk has the tensor's channels from `first_channel` on, of which `channels` exist.
  REDUX_DEVICE Stream(const Place& place, Buffer buffer, bool runs_back, int first_channel,
                      int channels)
      : element(place.args.problem.vectors[buffer].element), exists(channel < channels) {
    const int64_t token = runs_back ? place.end - 1 - first_token : place.start + first_token;
    const int size = element == Scalar::kF32 ? 4 : 2;
    token_bytes = place.args.problem.vectors[buffer].token_stride * (runs_back ? -size : size);
    next = static_cast<char*>(place.args.buffers[buffer]) +
           place.offset_in(buffer, token, first_channel + channel) * size;
  }

  REDUX_DEVICE void fetch(int tokens) {
    const auto load = [&](auto number) {
      advance(tokens, [&](int access, const char* address) {
        number = __ldg(reinterpret_cast<const decltype(number)*>(address));
        if constexpr (kWidth == 1) {
          bits[access][0] = number;
        } else {
          memcpy(bits[access], &number, sizeof(number));
        }
      });
    };
    if (element == Scalar::kF32) return load(std::conditional_t<kWidth == 1, uint32_t, uint4>{});
    load(std::conditional_t<kWidth == 1, uint16_t, uint2>{});
  }

  // Calls `vector_of(token).store(channel, values)` for what was fetched, once `change` has edited
  // each array of values. That includes tokens and channels which do not exist, and which nothing
  // uses.
  template <class VectorOf, class Change>
  REDUX_DEVICE void stage(VectorOf vector_of, Change change) {
    const auto widen = [&](Scalar half) {
#pragma unroll
      for (auto& quad : bits) {
        quad[3] = quad[1] >> 16, quad[2] = quad[1], quad[1] = quad[0] >> 16;
#pragma unroll
        for (uint32_t& one : quad) one = __float_as_uint(value_of(one, half));
      }
    };
    if (element != Scalar::kF32)
      element == Scalar::kBF16 ? widen(Scalar::kBF16) : widen(Scalar::kF16);
#pragma unroll
    for (int access = 0; access < kAccesses; ++access) {
      if ((access + 1) * kTokensAtATime > kTokens && token_of(access) >= kTokens) break;
      float values[smaller(kWidth, 4)];
      memcpy(values, bits[access], sizeof(values));
      change(values);
      vector_of(token_of(access)).store(channel, values);
    }
  }

  // Writes the next chunk of a result, which is `vector_of(token).total(channel)` times a factor.
  template <class VectorOf>
  REDUX_DEVICE void write(int tokens, VectorOf vector_of, float factor = 1) {
    advance(tokens, [&](int access, char* address) {
      const float4 sums = vector_of(token_of(access)).total(channel);
      with_type_of(element, [&](auto tag) {
        using T = typename decltype(tag)::type;
        using Quad = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
        const std::array<T, 4> quad{sums.x * factor, sums.y * factor, sums.z * factor,
                                    sums.w * factor};
        __stwb(reinterpret_cast<Quad*>(address), same_bits<Quad>(quad));
      });
    });
  }

 private:
  REDUX_DEVICE int token_of(int access) const { return first_token + access * kTokensAtATime; }

  // Calls `work(access, address)` for the next chunk, which has so many tokens.
  template <class Work>
  REDUX_DEVICE void advance(int tokens, Work work) {
#pragma unroll
    for (int access = 0; access < kAccesses; ++access) {
      if (exists && token_of(access) < tokens)
        work(access, next + token_bytes * (access * kTokensAtATime));
    }
    next += token_bytes * kTokens;
  }
};

}  // namespace redux::cuda
