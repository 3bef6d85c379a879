// A few closely packed columns. Threads that walked down them in global memory would each touch
// another cache line, so a block copies a flat stretch to shared memory and walks there.
#pragma once

#include "cuda/columns.cuh"
#include "cuda/staging.cuh"

namespace redux::cuda {

constexpr int kFullDepth = 32;

// A block takes a piece of `tile.rows` outers. `tile.across` is `inner`. Each column is cut into
// `tile.down` subtrees of `tile.depth` elements, which the threads take in turn.
template <class R, bool kShort>
__global__ void __launch_bounds__(kMaxThreads)
    narrow_columns(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kSize = sizeof(Element), kRows = kShort ? kShortColumn : 8;
  const Geometry& g = p.geometry;

  const auto [group, piece] = kShort ? Item{blockIdx.x, 0} : p.item(blockIdx.x);
  const int64_t first_outer = group * p.tile.rows, start = piece * p.pieces.length;
  const int64_t first_row = first_outer * g.inner;
  const int outers = smaller(p.tile.rows, g.outer - first_outer), length = p.piece_length(piece);
  const int inner = g.inner, down = kShort ? 1 : p.tile.down.value, depth = p.tile.depth;
  const int outer_bytes = g.outer_stride * kSize;
  const int row_bytes = g.reduce_stride * kSize, column_bytes = g.inner_stride * kSize;
  const char* source = p.input + first_outer * g.outer_stride * kSize + start * row_bytes;
  const int bytes =
      (outers - 1) * outer_bytes + (length - 1) * row_bytes + (inner - 1) * column_bytes + kSize;
  const int slots = outers * down * inner;
  const int subtree_packs = down > 1 ? ceil_div<int>(slots * sizeof(Acc), kPackBytes) : 0;
  char* staged = shared_memory<char>() + subtree_packs * kPackBytes;
  if (!begin_launch(p)) return;
  stage(p, source, bytes, staged);
  await_staging();

  // The tree is the same if a batch's places are XORed with a constant. Here that spreads threads
  // whose subtrees lie a power of two apart over the banks.
  const bool turns = !kShort && !kIsIndexed<Acc>;
  const int turn = turns ? divide(threadIdx.x, p.tile.across).quotient % kRows : 0;
  // A warp with subtrees of both kinds runs both loops.
  const bool mostly_whole = depth == kFullDepth && (down >= 8 || length % kFullDepth == 0);
#pragma unroll 1
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    const auto [subtree, column] = divide(slot, p.tile.across);
    const auto [outer, y] = kShort ? Division<int>{subtree, 0} : divide(subtree, p.tile.down);
    const char* top = staged + misalignment(source) + outer * outer_bytes + column * column_bytes;
    const int first = y * depth;
    const auto reduce_batch = [&](int batch, bool whole) {
      const int done = first + batch * kRows, left = length - done;
      const char* address = top + done * row_bytes;
      Element elements[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto* element = reinterpret_cast<const Element*>(address + (i ^ turn) * row_bytes);
        elements[i] = whole || (i ^ turn) < left ? *element : R::padding();
      }
      return R::reduce(elements, start + done);
    };
    Acc total[1];
    if (!kShort && mostly_whole && first + kFullDepth <= length) {
      Acc accs[kFullDepth / kRows];
#pragma unroll
      for (int batch = 0; batch < kFullDepth / kRows; ++batch)
        accs[batch] = reduce_batch(batch, true);
      total[0] = combine_tree<R>(accs);
    } else {
      combine_batches<R>(total, kShort ? 1 : uint32_t(depth) / kRows,
                         [&](int batch, Acc(&acc)[1]) { acc[0] = reduce_batch(batch, false); });
    }
    if (down == 1) {
      p.store_piece<R>(first_row + uint32_t(slot), piece, total[0]);
    } else {
      shared_memory<Acc>()[slot] = total[0];
    }
  }
  if (down == 1) return;
  finish_rows<R>(p, first_row, outers * inner, piece, down, inner, [&](int row) {
    const auto place = divide(row, p.tile.across);
    return shared_memory<Acc>() + place.quotient * down * inner + place.remainder;
  });
}

}  // namespace redux::cuda
