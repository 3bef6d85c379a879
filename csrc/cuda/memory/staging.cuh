// Copies between global and shared memory, made by a whole block. A byte keeps its place within a
// vector, so that both sides move in aligned vectors.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/memory/reader.cuh"

namespace redux::cuda {

// A tensor's memory, outside which nothing is read.
struct Bounds {
  const char* begin;
  int64_t bytes;
};

// Starts to copy the vectors that cover `bytes` of the input from `address`.
REDUX_DEVICE void stage(Bounds input, const char* address, int bytes, char* staged) {
  const char *floor = aligned_down(address), *end = input.begin + input.bytes;
  const int vectors = uint32_t(bytes + misalignment(address) + kVectorBytes - 1) / kVectorBytes;
  const int first = floor < input.begin, last = vectors - (floor + vectors * kVectorBytes > end);
#pragma unroll 2
  for (int i = first + threadIdx.x; i < last; i += blockDim.x) {
    __pipeline_memcpy_async(staged + i * kVectorBytes, floor + uint32_t(i * kVectorBytes),
                            kVectorBytes);
  }
  __pipeline_commit();
  // A vector that reaches past an end of the input is copied by bytes.
  if (last - first < vectors && threadIdx.x < 2 * kVectorBytes) {
    const int at = threadIdx.x + (threadIdx.x < kVectorBytes ? 0 : (vectors - 2) * kVectorBytes);
    const bool left_out = threadIdx.x < kVectorBytes ? first > 0 : last < vectors && last >= first;
    if (left_out && floor + at >= input.begin && floor + at < end) {
      staged[at] = floor[at];
    }
  }
}

// The same in fewer instructions, for many vectors. A warp copies several at constant offsets.
REDUX_DEVICE void stage_many(Bounds input, const char* address, int bytes, char* staged) {
  constexpr int kStep = kWarp * kVectorBytes, kTile = 4 * kStep;
  const char* const floor = aligned_down(address);
  const int reach = bytes + misalignment(address), whole = floor < input.begin ? 0 : reach & -kTile;
#pragma unroll 1
  for (int at = threadIdx.x / kWarp * kTile + threadIdx.x % kWarp * kVectorBytes; at < whole;
       at += blockDim.x / kWarp * kTile) {
    const char* from = floor + uint32_t(at);
    pin(from);
#pragma unroll
    for (int i = 0; i < kTile; i += kStep)
      __pipeline_memcpy_async(staged + at + i, from + i, kVectorBytes);
  }
  if (whole == reach) return __pipeline_commit();
  stage(input, whole ? floor + whole : address, whole ? reach - whole : bytes, staged + whole);
}

// `count` ranges of `bytes`, which lie `stride` apart in the input and `pitch` apart once
// staged. The two are equal modulo a vector, and no two ranges share a staged vector.
struct Ranges {
  int count, bytes;
  int64_t stride;
  int pitch;
};

REDUX_DEVICE void stage(Bounds input, const char* address, const Ranges& s,
                        const SmallDivisor& threads_per_range, char* staged) {
  // A thread takes the same vector of several ranges.
  const int lanes = threads_per_range.value,
            at_once = divide(blockDim.x, threads_per_range).quotient;
  const Division<int> place = divide(threadIdx.x, threads_per_range);
  const auto for_each_vector = [&](auto copy) {
    const int first = place.quotient, reach = first < at_once ? s.bytes + kVectorBytes - 1 : 0;
#pragma unroll 1
    for (int at = place.remainder * kVectorBytes; at < reach; at += lanes * kVectorBytes) {
      const char* from = address + first * s.stride + at;
      const int top = misalignment(address) + at, bottom = top + s.count * s.pitch;
#pragma unroll 1
      for (int to = top + first * s.pitch; to < bottom;
           to += at_once * s.pitch, from += at_once * s.stride) {
        const int skew = to & (kVectorBytes - 1);
        if (at - skew < s.bytes) copy(staged + (to - skew), aligned_down(from));
      }
    }
  };
  const char* end = input.begin + input.bytes;
  if (address - kVectorBytes >= input.begin &&
      address + (s.count - 1) * s.stride + s.bytes + kVectorBytes <= end) {
    for_each_vector(
        [](char* to, const char* from) { __pipeline_memcpy_async(to, from, kVectorBytes); });
  } else {
    for_each_vector([&](char* to, const char* from) {
      if (from >= input.begin && from + kVectorBytes <= end) {
        return __pipeline_memcpy_async(to, from, kVectorBytes);
      }
#pragma unroll 1
      for (int at = 0; at < kVectorBytes; ++at) {
        if (from + at >= input.begin && from + at < end) to[at] = from[at];
      }
    });
  }
  __pipeline_commit();
}

// Waits for all but the `kPending` latest calls of `stage`.
template <int kPending = 0>
REDUX_DEVICE void await_staging() {
  __pipeline_wait_prior(kPending);
  __syncthreads();
}

// Once the block has written `count` values to `staged`, which is as misaligned as `out`.
template <class T>
REDUX_DEVICE void unstage(T* out, const T* staged, int count) {
  const int skew = misalignment(reinterpret_cast<const char*>(out)) / sizeof(T);
  const int head = min(count, -skew & (kPerVector<T> - 1));
  const int tail = count - ((count - head) & (kPerVector<T> - 1));
  __syncthreads();
#pragma unroll 1
  for (int at = head + threadIdx.x * kPerVector<T>; at < tail; at += blockDim.x * kPerVector<T>) {
    store_aligned(out + at, load_aligned(reinterpret_cast<const char*>(staged + at)));
  }
  const int edge = threadIdx.x + (int(threadIdx.x) < head ? 0 : tail - head);
  if (edge < count) out[edge] = staged[edge];
}

}  // namespace redux::cuda
