// A few closely packed columns. Threads that walked down them in global memory would each touch
// another cache line, so a block copies a flat range to shared memory and walks there.
#pragma once

#include "cuda/reduce/columns.cuh"

namespace redux::cuda {

constexpr int kFullDepth = 32;

// A block takes one split of several outers. Its threads take the columns' subtrees in turn.
template <class R, bool kShort>
__global__ void __launch_bounds__(kMaxThreads)
    narrow_columns(const __grid_constant__ FamilyArgs<NarrowColumnsParams> p) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kSize = sizeof(Element), kRows = kShort ? kShortColumn : 8;
  const Geometry& g = p.geometry;
  const NarrowColumnsParams& f = p.family;

  const auto [group, split] = kShort ? Task{blockIdx.x, 0} : p.task(blockIdx.x);
  const int64_t first_outer = group * f.outers_per_block, start = split * p.splits.length;
  const int64_t first_row = first_outer * g.inner;
  const int outers = smaller(f.outers_per_block, g.outer - first_outer),
            length = p.split_length(split);
  const int inner = g.inner, down = kShort ? 1 : f.subtrees_per_column.value,
            depth = f.subtree_length;
  const int outer_bytes = g.outer_stride * kSize;
  const int row_bytes = g.reduce_stride * kSize, column_bytes = g.inner_stride * kSize;
  const char* source = p.input + first_outer * g.outer_stride * kSize + start * row_bytes;
  const int bytes =
      (outers - 1) * outer_bytes + (length - 1) * row_bytes + (inner - 1) * column_bytes + kSize;
  const int slots = outers * down * inner;
  const int subtree_vectors = down > 1 ? ceil_div<int>(slots * sizeof(Acc), kVectorBytes) : 0;
  char* staged = shared_memory<char>() + subtree_vectors * kVectorBytes;
  if (!begin_launch(p)) return;
  stage(p.bounds(), source, bytes, staged);
  await_staging();

  // XORing a batch's indices with a constant only swaps siblings in the tree, so it changes no bit.
  // It avoids bank conflicts between subtrees that lie a power of two apart.
  const bool swizzles = !kShort && !R::kIndexed;
  const int swizzle = swizzles ? divide(threadIdx.x, f.columns).quotient % kRows : 0;
  // Whole subtrees take an unrolled path, unless most warps would diverge and run both.
  const bool mostly_whole = depth == kFullDepth && (down >= 8 || length % kFullDepth == 0);
#pragma unroll 1
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    const auto [subtree, column] = divide(slot, f.columns);
    const auto [outer, y] =
        kShort ? Division<int>{subtree, 0} : divide(subtree, f.subtrees_per_column);
    const char* top = staged + misalignment(source) + outer * outer_bytes + column * column_bytes;
    const int first = y * depth;
    const auto reduce_batch = [&](int batch, bool whole) {
      const int done = first + batch * kRows, left = length - done;
      const char* address = top + done * row_bytes;
      Element elements[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto* element = reinterpret_cast<const Element*>(address + (i ^ swizzle) * row_bytes);
        elements[i] = whole || (i ^ swizzle) < left ? *element : R::padding();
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
      p.store_split<R>(first_row + uint32_t(slot), split, total[0]);
    } else {
      shared_memory<Acc>()[slot] = total[0];
    }
  }
  if (down == 1) return;
  finish_rows<R>(p, first_row, outers * inner, split, down, inner, [&](int row) {
    const auto place = divide(row, f.columns);
    return shared_memory<Acc>() + place.quotient * down * inner + place.remainder;
  });
}

}  // namespace redux::cuda
