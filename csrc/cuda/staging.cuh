// Copies between global and shared memory, made by a whole block. A byte keeps its place within a
// pack, so that both sides move in aligned packs.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/reduce_params.cuh"

namespace redux::cuda {

// Starts to copy the packs that cover `bytes` of the input from `address`.
REDUX_DEVICE void stage(const ReduceParams& p, const char* address, int bytes, char* staged) {
  const char *floor = aligned_down(address), *end = p.input + p.span_bytes;
  const int packs = uint32_t(bytes + misalignment(address) + kPackBytes - 1) / kPackBytes;
  const int first = floor < p.input, last = packs - (floor + packs * kPackBytes > end);
#pragma unroll 2
  for (int i = first + threadIdx.x; i < last; i += blockDim.x) {
    __pipeline_memcpy_async(staged + i * kPackBytes, floor + uint32_t(i * kPackBytes), kPackBytes);
  }
  __pipeline_commit();
  // A pack that reaches past an end of the input is copied by bytes.
  if (last - first < packs && threadIdx.x < 2 * kPackBytes) {
    const int at = threadIdx.x + (threadIdx.x < kPackBytes ? 0 : (packs - 2) * kPackBytes);
    const bool left_out = threadIdx.x < kPackBytes ? first > 0 : last < packs && last >= first;
    if (left_out && floor + at >= p.input && floor + at < end) {
      staged[at] = floor[at];
    }
  }
}

// `count` stretches of `bytes`, which lie `stride` apart in the input and `pitch` apart once
// staged. The two are equal modulo a pack, and no two stretches share a staged pack.
struct Stretches {
  int count, bytes;
  int64_t stride;
  int pitch;
};

REDUX_DEVICE void stage(const ReduceParams& p, const char* address, const Stretches& s,
                        char* staged) {
  // A thread takes the same pack of several stretches.
  const int lanes = p.slab.lanes.value, at_once = divide(blockDim.x, p.slab.lanes).quotient;
  const Division<int> place = divide(threadIdx.x, p.slab.lanes);
  const auto for_each_pack = [&](auto copy) {
    const int first = place.quotient, reach = first < at_once ? s.bytes + kPackBytes - 1 : 0;
#pragma unroll 1
    for (int at = place.remainder * kPackBytes; at < reach; at += lanes * kPackBytes) {
      const char* from = address + first * s.stride + at;
      const int top = misalignment(address) + at, bottom = top + s.count * s.pitch;
#pragma unroll 1
      for (int to = top + first * s.pitch; to < bottom;
           to += at_once * s.pitch, from += at_once * s.stride) {
        const int skew = to & (kPackBytes - 1);
        if (at - skew < s.bytes) copy(staged + (to - skew), aligned_down(from));
      }
    }
  };
  const char* end = p.input + p.span_bytes;
  if (address - kPackBytes >= p.input &&
      address + (s.count - 1) * s.stride + s.bytes + kPackBytes <= end) {
    for_each_pack(
        [](char* to, const char* from) { __pipeline_memcpy_async(to, from, kPackBytes); });
  } else {
    for_each_pack([&](char* to, const char* from) {
      if (from >= p.input && from + kPackBytes <= end) {
        return __pipeline_memcpy_async(to, from, kPackBytes);
      }
#pragma unroll 1
      for (int at = 0; at < kPackBytes; ++at) {
        if (from + at >= p.input && from + at < end) to[at] = from[at];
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
  const int head = min(count, -skew & (kPerPack<T> - 1));
  const int tail = count - ((count - head) & (kPerPack<T> - 1));
  __syncthreads();
#pragma unroll 1
  for (int at = head + threadIdx.x * kPerPack<T>; at < tail; at += blockDim.x * kPerPack<T>) {
    store_aligned(out + at, load_aligned(reinterpret_cast<const char*>(staged + at)));
  }
  const int edge = threadIdx.x + (int(threadIdx.x) < head ? 0 : tail - head);
  if (edge < count) out[edge] = staged[edge];
}

}  // namespace redux::cuda
