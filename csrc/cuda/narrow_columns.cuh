// A few closely packed columns. Threads that walked down them in global memory would each touch
// another cache line, so a block copies a flat stretch to shared memory and walks there.
#pragma once

#include "cuda/column_tree.cuh"

namespace redux::cuda {

constexpr int kStagedRowsPerBatch = 8;

// A spare pack after every 128 bytes spreads the threads' starting rows over the banks.
REDUX_DEVICE int padded_offset(int offset) { return offset + offset / 128u * kPackBytes; }

// Block: (the columns of one or more outers, a power of two of threads down them). A block takes
// a piece of `rows_per_block` outers, which must fit in shared memory.
template <class R>
__global__ void __launch_bounds__(kMaxThreads)
    narrow_columns(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kSize = sizeof(Element);
  const Geometry& g = p.geometry;

  const Division block = divide(blockIdx.x, p.blocks_per_piece);
  const int64_t piece = p.pieces.first + block.quotient;
  const int64_t first_outer = block.remainder * p.rows_per_block;
  const int outers = smaller(p.rows_per_block, g.outer - first_outer);
  const int64_t start = piece * p.pieces.length;
  const int length = p.piece_length(piece);
  const int outer_bytes = g.outer_stride * kSize;
  const int row_bytes = g.reduce_stride * kSize, column_bytes = g.inner_stride * kSize;
  const char* source = p.input + first_outer * g.outer_stride * kSize + start * row_bytes;
  const int bytes = (outers - 1) * outer_bytes + (length - 1) * row_bytes +
                    (int(g.inner) - 1) * column_bytes + kSize;
  char* staged = shared_memory<char>() + ceil_div<int>(column_pitch() * sizeof(Acc), 16) * 16;
  begin_launch(p.shape);
  stage(source, bytes, p.span(), threadIdx.y * blockDim.x + threadIdx.x, blockDim.x * blockDim.y,
        [&](int i) { return reinterpret_cast<Pack*>(staged + padded_offset(i * kPackBytes)); });

  const int rows_per_thread = p.pieces.length >> (31 - __clz(blockDim.y));
  const Division place = divide(threadIdx.x, p.inner);
  const int outers_per_pass = divide(blockDim.x, p.inner).quotient;
#pragma unroll 1
  for (int pass = 0; pass < outers; pass += outers_per_pass) {
    const int outer = pass + int(place.quotient);
    const int column = misalignment(source) + outer * outer_bytes + place.remainder * column_bytes;
    Acc totals[1];
    combine_batches<R>(
        totals, rows_per_thread / kStagedRowsPerBatch, [&](int batch, Acc(&accs)[1]) {
          const int first = threadIdx.y * rows_per_thread + batch * kStagedRowsPerBatch;
          const int left = outer < outers ? length - first : 0;
          Element elements[kStagedRowsPerBatch];
#pragma unroll
          for (int i = 0; i < kStagedRowsPerBatch; ++i) {
            const char* at = staged + padded_offset(column + (first + i) * row_bytes);
            elements[i] = i < left ? *reinterpret_cast<const Element*>(at) : R::padding();
          }
          accs[0] = R::reduce(elements, start + first);
        });
    combine_over_y<R>(totals);
    if (threadIdx.y == 0 && outer < outers) {
      p.store_piece<R>((first_outer + outer) * g.inner + place.remainder, piece, totals[0]);
    }
    if (blockDim.y > 1) __syncthreads();
  }
}

}  // namespace redux::cuda
