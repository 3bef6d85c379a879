// Closely packed rows of up to 64 bytes. Whole vectors to a row would leave much of each load
// unused, so a block copies a flat range to shared memory, and each thread takes whole rows from
// there.
#pragma once

#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

template <class R, int kWords>
REDUX_DEVICE typename R::Acc reduce_staged_row(int offset, int row_bytes) {
  using Element = typename R::Element;
  const uint32_t* source = shared_memory<uint32_t>() + offset / 4;
  Words<kWords> words;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    words.word[i] =
        sizeof(Element) < 4 ? __funnelshift_r(source[i], source[i + 1], 8 * offset) : source[i];
  }
  return reduce_words<R>(splice(words, repeated<Element, kWords>(R::padding()), row_bytes), 0);
}

template <class R, int kWords>
REDUX_DEVICE void reduce_staged_rows(const ReduceArgs& p, int64_t first_row, int rows, int offset,
                                     int stride, int row_bytes) {
  if constexpr (kWords < 16) {
    if (row_bytes > 4 * kWords) {
      return reduce_staged_rows<R, 2 * kWords>(p, first_row, rows, offset, stride, row_bytes);
    }
  }
  const int64_t out_step = blockDim.x * p.geometry.out_inner_stride;
  int64_t out_offset = (first_row + threadIdx.x) * p.geometry.out_inner_stride;
#pragma unroll 1
  for (int row = threadIdx.x; row < rows; row += blockDim.x, out_offset += out_step) {
    const auto total = reduce_staged_row<R, kWords>(offset + row * stride, row_bytes);
    R::store(p.out, out_offset, total, p.recipe, p.geometry.length);
  }
}

// The rows must be in one outer.
template <class R>
__global__ void __launch_bounds__(kMaxThreads)
    tiny_rows(const __grid_constant__ FamilyArgs<TinyRowsParams> p) {
  constexpr int kSize = sizeof(typename R::Element);
  const int64_t first_row = blockIdx.x * p.family.rows_per_block;
  const int rows = smaller(p.family.rows_per_block, p.rows - first_row);
  const int stride = p.geometry.inner_stride * kSize;
  const int row_bytes = p.geometry.length * kSize;
  const char* first = p.input + first_row * stride;
  begin_launch(p);
  stage(p.bounds(), first, (rows - 1) * stride + row_bytes, shared_memory<char>());
  await_staging();
  constexpr int kFewestWords = kSize < 4 ? 1 : kSize / 2;
  reduce_staged_rows<R, kFewestWords>(p, first_row, rows, misalignment(first), stride, row_bytes);
}

}  // namespace redux::cuda
