// Brings the inputs of a chunk of tokens from global memory to shared memory, as float32.
//
// It happens in two steps, so that the loads are in flight while the previous chunk is computed:
// `fetch` loads each element's bits into a register, and `stage` later converts and stores them.
#pragma once

#include "common/recurrence.h"
#include "common/scalars.h"
#include "cuda/kernel.cuh"

namespace redux::cuda {

constexpr int kRecurrenceThreads = 128;

// The tokens of one sequence, in the order in which a pass takes them.
struct Walk {
  int64_t sample, first_token;
  int direction;  // 1 or -1.
};

// One thread's place in a tensor of vectors, of which a block takes kWidth channels.
template <int kWidth, int kTokens>
struct Cursor {
  // A block's threads cover this many tokens at a time, or else make this many passes over one.
  static constexpr int kTokensAtATime =
      kWidth < kRecurrenceThreads ? kRecurrenceThreads / kWidth : 1;
  static constexpr int kPasses = kWidth / (kRecurrenceThreads / kTokensAtATime);
  static constexpr int kElements = kTokens * kWidth / kRecurrenceThreads;

  static REDUX_DEVICE int token_of(int element) {
    return element / kPasses * kTokensAtATime + (kTokensAtATime > 1 ? threadIdx.x / kWidth : 0);
  }
  static REDUX_DEVICE int channel_of(int element) {
    return element % kPasses * kRecurrenceThreads + threadIdx.x % kWidth;
  }

  const recurrence::Vectors& vectors;
  void* data;
  int64_t offset;  // Of the thread's first element in the next chunk.
  int direction;

  REDUX_DEVICE Cursor(const recurrence::Vectors& vectors, void* data, const Walk& walk, int head,
                      int first_channel)
      : vectors(vectors), data(data), direction(walk.direction) {
    offset = walk.sample * vectors.sample_stride +
             (walk.first_token + token_of(0) * direction) * vectors.token_stride +
             (vectors.sharing_heads > 1 ? head / int(vectors.sharing_heads) : head) *
                 vectors.head_stride +
             (first_channel + channel_of(0)) * vectors.channel_stride;
  }

  // Calls `access(element, address)` for each of the thread's elements that exists in a chunk of so
  // many tokens and channels, and moves on to the next chunk.
  template <class T, class Access>
  REDUX_DEVICE void for_each(int tokens, int channels, Access access) {
    const int64_t step = vectors.token_stride * direction * kTokensAtATime;
    T* address = static_cast<T*>(data) + offset;
#pragma unroll
    for (int element = 0; element < kElements; ++element) {
      if (token_of(element) < tokens && channel_of(element) < channels)
        access(element, address + element % kPasses * kRecurrenceThreads * vectors.channel_stride);
      if (element % kPasses == kPasses - 1) address += step;
    }
    offset += step * (kTokens / kTokensAtATime);
  }
};

template <int kWidth, int kTokens>
struct Input : Cursor<kWidth, kTokens> {
  using Base = Cursor<kWidth, kTokens>;
  using Base::Base;

  uint32_t bits[Base::kElements] = {};

  REDUX_DEVICE void fetch(int tokens, int channels) {
    const auto load = [&](int element, const auto* address) { bits[element] = __ldg(address); };
    if (this->vectors.element == Scalar::kF32) {
      this->template for_each<uint32_t>(tokens, channels, load);
    } else {
      this->template for_each<uint16_t>(tokens, channels, load);
    }
  }

  // Stores `change(value)` at `staged[token][place(channel)]`. It may also store values for tokens
  // and channels that do not exist, which nothing uses.
  template <class Place, class Change>
  REDUX_DEVICE void stage(float (*staged)[kWidth], int tokens, Place place, Change change) const {
    // A step of decoding has a single token, and would otherwise pay for a whole chunk.
    if (tokens <= Base::kTokensAtATime) return stage_first<Base::kPasses>(staged, place, change);
    stage_first<Base::kElements>(staged, place, change);
  }

 private:
  template <int kCount, class Place, class Change>
  REDUX_DEVICE void stage_first(float (*staged)[kWidth], Place place, Change change) const {
    float values[kCount];
    const auto convert = [&](auto widen) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = widen(bits[i]);
    };
    if (this->vectors.element == Scalar::kF32) {
      convert([](uint32_t bits) { return __uint_as_float(bits); });
    } else if (this->vectors.element == Scalar::kBF16) {
      convert([](uint32_t bits) { return __uint_as_float(bits << 16); });
    } else {
      convert([](uint32_t bits) { return float(Half(uint16_t(bits), Half::from_bits())); });
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      staged[Base::token_of(i)][place(Base::channel_of(i))] = change(values[i]);
  }
};

template <int kWidth, int kTokens>
struct Output : Cursor<kWidth, kTokens> {
  using Base = Cursor<kWidth, kTokens>;
  using Base::Base;

  // Writes `value_at(token, channel)` for a chunk.
  template <class ValueAt>
  REDUX_DEVICE void write(int tokens, int channels, ValueAt value_at) {
    const auto store = [&](int element, auto* address) {
      *address = value_at(Base::token_of(element), Base::channel_of(element));
    };
    if (this->vectors.element == Scalar::kF32) {
      this->template for_each<float>(tokens, channels, store);
    } else if (this->vectors.element == Scalar::kBF16) {
      this->template for_each<BFloat16>(tokens, channels, store);
    } else {
      this->template for_each<Half>(tokens, channels, store);
    }
  }
};

}  // namespace redux::cuda
