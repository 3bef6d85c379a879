// Reduces a few closely packed columns, such as those of an (n, 3) matrix.
//
// Threads that walked down them in global memory would each touch another cache line. So a block
// copies one split of several outers to shared memory, as one flat range of aligned vectors. Each
// column is cut into subtrees of up to 32 elements there. Each subtree is a work item, or slot, and
// thread t takes slots t, t + blockDim.x, and so on. Slots are numbered by (outer, subtree,
// column): in a (64, 3) matrix, slots 0 to 2 are the upper halves of the three columns, and slots 3
// to 5 the lower halves.
//
// It copies any gaps with the data and reads every element singly, so it pays only for narrow,
// dense inputs.
//
// Terms:
// - The input is pictured as a matrix whose columns are reduced (columns.cuh). `args.rows`,
//   `first_row` and `finish_rows` count results, and so refer to columns of that matrix.
// - The input may be a stack of such matrices. Each is called an outer, and has `inner` columns.
// - A split is the part of a column that one block reduces. A short column is a single split.
// - A subtree is an aligned range of a column, a power of two long, that is combined as a binary
//   tree (docs/order.md).
// - `R` is the reducer (common/reducers.h), which defines the operation.
#pragma once

#include "cuda/reduce/columns.cuh"

namespace redux::cuda {

// The elements in the longest subtree.
constexpr int kFullDepth = 32;

// kShort is for columns of up to kShortColumn elements, which one thread finishes.
template <class R, bool kShort>
__global__ void __launch_bounds__(kMaxThreads)
    narrow_columns(const __grid_constant__ FamilyArgs<NarrowColumnsParams> args) {
  using Element = typename R::Element;
  using Acc = typename R::Acc;
  constexpr int kItemSize = sizeof(Element), kRows = kShort ? kShortColumn : 8;
  const Geometry& geometry = args.geometry;
  const NarrowColumnsParams& family = args.family;

  const auto [group, split] = kShort ? Task{blockIdx.x, /*split=*/0} : args.task(blockIdx.x);
  const int64_t first_outer = group * family.outers_per_block, start = split * args.splits.length;
  const int64_t first_row = first_outer * geometry.inner;
  const int outers = smaller(family.outers_per_block, geometry.outer - first_outer);
  const int length = args.split_length(split);
  // Each column of the split has `down` subtrees, of `depth` elements each.
  const int inner = geometry.inner, down = kShort ? 1 : family.subtrees_per_column.value;
  const int depth = family.subtree_length;
  const int outer_bytes = geometry.outer_stride * kItemSize;
  const int row_bytes = geometry.reduce_stride * kItemSize;
  const int column_bytes = geometry.inner_stride * kItemSize;
  const char* source =
      args.input + first_outer * geometry.outer_stride * kItemSize + start * row_bytes;
  const int bytes = (outers - 1) * outer_bytes + (length - 1) * row_bytes +
                    (inner - 1) * column_bytes + kItemSize;
  const int slots = outers * down * inner;
  // Shared memory holds the subtrees' totals, if a column has several, and then the staged input.
  const int subtree_vectors = down > 1 ? ceil_div<int>(slots * sizeof(Acc), kVectorBytes) : 0;
  char* staged = shared_memory<char>() + subtree_vectors * kVectorBytes;
  // Waits for the previous kernel if need be. An extra block, with no work, returns here.
  if (!begin_launch(args)) return;
  stage(args.bounds(), source, bytes, staged);
  await_staging();

  // XORing a batch's indices with a constant only swaps siblings in the tree, so it changes no bit:
  // a swizzle of 1 gives (x1 + x0) + (x3 + x2). It avoids bank conflicts between subtrees that lie
  // a power of two apart.
  const bool swizzles = !kShort && !R::kIndexed;
  const int swizzle = swizzles ? divide(threadIdx.x, family.columns).quotient % kRows : 0;
  // Full subtrees take an unrolled path, unless most warps would diverge and run both paths.
  const bool mostly_full = depth == kFullDepth && (down >= 8 || length % kFullDepth == 0);
#pragma unroll 1
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    const auto [subtree, column] = divide(slot, family.columns);
    const auto [outer, y] =
        kShort ? Division<int>{subtree, 0} : divide(subtree, family.subtrees_per_column);
    const char* column_start =
        staged + misalignment(source) + outer * outer_bytes + column * column_bytes;
    const int first = y * depth;
    const auto reduce_batch = [&](int batch, bool is_full) {
      const int done = first + batch * kRows, remaining = length - done;
      const char* address = column_start + done * row_bytes;
      Element elements[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto* element = reinterpret_cast<const Element*>(address + (i ^ swizzle) * row_bytes);
        elements[i] = is_full || (i ^ swizzle) < remaining ? *element : R::padding();
      }
      return R::reduce(elements, start + done);
    };
    Acc total[1];
    if (!kShort && mostly_full && first + kFullDepth <= length) {
      Acc accs[kFullDepth / kRows];
#pragma unroll
      for (int batch = 0; batch < kFullDepth / kRows; ++batch)
        accs[batch] = reduce_batch(batch, /*is_full=*/true);
      total[0] = combine_tree<R>(accs);
    } else {
      combine_batches<R>(total, kShort ? 1 : uint32_t(depth) / kRows, [&](int batch, Acc(&acc)[1]) {
        acc[0] = reduce_batch(batch, /*is_full=*/false);
      });
    }
    if (down == 1) {
      args.store_split<R>(first_row + uint32_t(slot), split, total[0]);
    } else {
      shared_memory<Acc>()[slot] = total[0];
    }
  }
  if (down == 1) return;
  finish_rows<R>(args, first_row, outers * inner, split, down, inner, [&](int row) {
    const auto position = divide(row, family.columns);
    return shared_memory<Acc>() + position.quotient * down * inner + position.remainder;
  });
}

}  // namespace redux::cuda
