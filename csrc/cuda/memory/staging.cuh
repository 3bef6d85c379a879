// Staging: a whole block copies data between global and shared memory. A kernel stages its input
// when its threads want elements in a pattern that would be slow to load from global memory.
//
// Each byte keeps its position within a 16-byte vector, so that both sides move in aligned vectors.
// The data of `address` therefore starts at `staged + misalignment(address)`. Copies into shared
// memory are asynchronous, and `await_staging` waits for them. The block must be one-dimensional,
// with whole warps, and a buffer that `stage` fills must be aligned to 16 bytes.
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
  const char *base = aligned_down(address), *end = input.begin + input.bytes;
  const int vectors = uint32_t(bytes + misalignment(address) + kVectorBytes - 1) / kVectorBytes;
  // Vectors [first, last) lie wholly inside the input. At most one is left out at each end.
  const int first = base < input.begin, last = vectors - (base + vectors * kVectorBytes > end);
#pragma unroll 2
  for (int i = first + threadIdx.x; i < last; i += blockDim.x) {
    __pipeline_memcpy_async(staged + i * kVectorBytes, base + uint32_t(i * kVectorBytes),
                            kVectorBytes);
  }
  __pipeline_commit();
  // A vector that reaches past an end of the input is copied by bytes: the first vector by threads
  // 0 to 15, and the last by threads 16 to 31.
  if (last - first < vectors && threadIdx.x < 2 * kVectorBytes) {
    const int byte = threadIdx.x + (threadIdx.x < kVectorBytes ? 0 : (vectors - 2) * kVectorBytes);
    const bool is_skipped =
        threadIdx.x < kVectorBytes ? first > 0 : last < vectors && last >= first;
    if (is_skipped && base + byte >= input.begin && base + byte < end) {
      staged[byte] = base[byte];
    }
  }
}

// Does the same as `stage` in fewer instructions, for a long range. Each warp copies tiles of 2 KiB
// at constant offsets, and `stage` takes what is left.
REDUX_DEVICE void stage_many(Bounds input, const char* address, int bytes, char* staged) {
  constexpr int kStep = kWarp * kVectorBytes, kTile = 4 * kStep;
  const char* const base = aligned_down(address);
  const int span = bytes + misalignment(address);
  const int tiled_bytes = base < input.begin ? 0 : span & -kTile;
#pragma unroll 1
  for (int byte = threadIdx.x / kWarp * kTile + threadIdx.x % kWarp * kVectorBytes;
       byte < tiled_bytes; byte += blockDim.x / kWarp * kTile) {
    const char* from = base + uint32_t(byte);
    keep_in_register(from);
#pragma unroll
    for (int i = 0; i < kTile; i += kStep)
      __pipeline_memcpy_async(staged + byte + i, from + i, kVectorBytes);
  }
  if (tiled_bytes == span) return __pipeline_commit();
  stage(input, tiled_bytes ? base + tiled_bytes : address, tiled_bytes ? span - tiled_bytes : bytes,
        staged + tiled_bytes);
}

// `count` ranges of `bytes` each, which lie `stride` bytes apart in the input and `pitch` bytes
// apart once staged. `stride` and `pitch` must be equal modulo 16, and no two ranges may share a
// staged vector. For example, ranges of 20 bytes with a stride of 100 can have a pitch of 36.
struct Ranges {
  int count, bytes;
  int64_t stride;
  int pitch;
};

// Starts to copy several ranges, the first of which is at `address`. Each group of
// `threads_per_range` threads copies one range at a time, so a thread takes the same vector of
// several ranges.
REDUX_DEVICE void stage(Bounds input, const char* address, const Ranges& ranges,
                        const SmallDivisor& threads_per_range, char* staged) {
  const int group_threads = threads_per_range.value;
  const int groups = divide(blockDim.x, threads_per_range).quotient;
  // The quotient is this thread's first range, and the remainder its first vector in a range.
  const Division<int> thread = divide(threadIdx.x, threads_per_range);
  const auto for_each_vector = [&](auto copy) {
    const int first = thread.quotient;
    const int span = first < groups ? ranges.bytes + kVectorBytes - 1 : 0;
#pragma unroll 1
    for (int byte = thread.remainder * kVectorBytes; byte < span;
         byte += group_threads * kVectorBytes) {
      const char* from = address + first * ranges.stride + byte;
      // `top`, `bottom` and `to` are byte offsets in `staged`. `skew` rounds `to` down to a vector.
      const int top = misalignment(address) + byte, bottom = top + ranges.count * ranges.pitch;
#pragma unroll 1
      for (int to = top + first * ranges.pitch; to < bottom;
           to += groups * ranges.pitch, from += groups * ranges.stride) {
        const int skew = to & (kVectorBytes - 1);
        if (byte - skew < ranges.bytes) copy(staged + (to - skew), aligned_down(from));
      }
    }
  };
  const char* end = input.begin + input.bytes;
  // Only a block near an end of the input needs to check each vector.
  if (address - kVectorBytes >= input.begin &&
      address + (ranges.count - 1) * ranges.stride + ranges.bytes + kVectorBytes <= end) {
    for_each_vector(
        [](char* to, const char* from) { __pipeline_memcpy_async(to, from, kVectorBytes); });
  } else {
    for_each_vector([&](char* to, const char* from) {
      if (from >= input.begin && from + kVectorBytes <= end) {
        return __pipeline_memcpy_async(to, from, kVectorBytes);
      }
#pragma unroll 1
      for (int byte = 0; byte < kVectorBytes; ++byte) {
        if (from + byte >= input.begin && from + byte < end) to[byte] = from[byte];
      }
    });
  }
  __pipeline_commit();
}

// Waits for all but the `kPending` latest calls of `stage`. Every thread of the block must call it.
template <int kPending = 0>
REDUX_DEVICE void await_staging() {
  __pipeline_wait_prior(kPending);
  __syncthreads();
}

// Copies `count` values that the block has written at `staged` to `out`, which has the same
// misalignment. Values [head, tail) move in vectors, and the rest singly. For 10 floats that start
// 4 bytes past a multiple of 16, `head` is 3 and `tail` is 7. Every thread of the block must call
// it.
template <class T>
REDUX_DEVICE void unstage(T* out, const T* staged, int count) {
  const int skew = misalignment(reinterpret_cast<const char*>(out)) / sizeof(T);
  const int head = min(count, -skew & (kPerVector<T> - 1));
  const int tail = count - ((count - head) & (kPerVector<T> - 1));
  __syncthreads();
#pragma unroll 1
  for (int index = head + threadIdx.x * kPerVector<T>; index < tail;
       index += blockDim.x * kPerVector<T>) {
    store_aligned(out + index, load_aligned(reinterpret_cast<const char*>(staged + index)));
  }
  const int edge = threadIdx.x + (int(threadIdx.x) < head ? 0 : tail - head);
  if (edge < count) out[edge] = staged[edge];
}

}  // namespace redux::cuda
