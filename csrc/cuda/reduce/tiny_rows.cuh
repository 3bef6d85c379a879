// Reduces closely packed rows of up to 64 bytes that are not aligned to vectors.
//
// Loading vectors for each row would leave much of each load unused. So a block copies the flat
// range that holds all its rows to shared memory, in aligned vectors. Each thread then reduces
// whole rows from there, one at a time, and no threads need to exchange totals.
//
// The cost is a trip through shared memory. Rows that lie a multiple of 32 bytes apart would share
// a few of its banks, so the planner does not send those here.
//
// Terms:
// - A row is all the elements that are reduced to one result.
// - A vector is 16 bytes, and a word is 4.
// - `R` is the reducer (common/reducers.h), which defines the operation.
// - To stage data is to copy it to shared memory.
#pragma once

#include "cuda/reduce/arguments.cuh"

namespace redux::cuda {

// Returns the total of the row that starts at byte `offset` of shared memory. It reads kWords
// words, which may reach past the row, and replaces what lies past the row's end with elements that
// change no result.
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
  return reduce_words<R>(splice(words, repeated<Element, kWords>(R::padding()), row_bytes),
                         /*first_index=*/0);
}

// Reduces and stores the block's rows. It first doubles kWords until a row fits, so that the loop
// is compiled for each power of two.
template <class R, int kWords>
REDUX_DEVICE void reduce_staged_rows(const ReduceArgs& args, int64_t first_row, int rows,
                                     int offset, int stride_bytes, int row_bytes) {
  if constexpr (kWords < 16) {
    if (row_bytes > 4 * kWords) {
      return reduce_staged_rows<R, 2 * kWords>(args, first_row, rows, offset, stride_bytes,
                                               row_bytes);
    }
  }
  const int64_t out_step = blockDim.x * args.geometry.out_inner_stride;
  int64_t out_offset = (first_row + threadIdx.x) * args.geometry.out_inner_stride;
#pragma unroll 1
  for (int row = threadIdx.x; row < rows; row += blockDim.x, out_offset += out_step) {
    const auto total = reduce_staged_row<R, kWords>(offset + row * stride_bytes, row_bytes);
    R::store(args.out, out_offset, total, args.recipe, args.geometry.length);
  }
}

// A block takes `rows_per_block` neighbouring rows. The rows must be evenly spaced
// (`geometry.outer` is 1).
template <class R>
__global__ void __launch_bounds__(kMaxThreads)
    tiny_rows(const __grid_constant__ FamilyArgs<TinyRowsParams> args) {
  constexpr int kItemSize = sizeof(typename R::Element);
  const int64_t first_row = blockIdx.x * args.family.rows_per_block;
  const int rows = smaller(args.family.rows_per_block, args.rows - first_row);
  const int stride_bytes = args.geometry.inner_stride * kItemSize;
  const int row_bytes = args.geometry.length * kItemSize;
  const char* source = args.input + first_row * stride_bytes;
  begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
  stage(args.bounds(), source, (rows - 1) * stride_bytes + row_bytes, shared_memory<char>());
  await_staging();
  constexpr int kFewestWords = kItemSize < 4 ? 1 : kItemSize / 2;
  reduce_staged_rows<R, kFewestWords>(args, first_row, rows, misalignment(source), stride_bytes,
                                      row_bytes);
}

}  // namespace redux::cuda
