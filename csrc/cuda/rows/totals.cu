// The two small kernels that may follow a row kernel. One finishes the gradients of a norm's
// parameters, and the other takes the sum or the mean of cross-entropy's losses.
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum.
#include "common/launcher.h"
#include "cuda/collectives/block.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {
namespace {

struct FoldRowsArgs : FoldRowsParams {
  const float* chunk_totals;  // (chunks, width)
  float* totals;              // (width)
};

// Finishes the parameters' gradients, which are sums over all rows, from the total of each chunk of
// rows. Each thread adds one column of those totals from top to bottom.
__global__ void fold_rows_kernel(const __grid_constant__ FoldRowsArgs args) {
  const int64_t column = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
  if (column >= args.width) return;
  float total = 0;
#pragma unroll 16
  for (int64_t chunk = 0; chunk < args.chunks; ++chunk)
    total += args.chunk_totals[chunk * args.width + column];
  args.totals[column] = total;
}

const char* launch_fold(const FoldRowsParams& params, void* const* addresses, void* stream) {
  FoldRowsArgs args{params, static_cast<float*>(addresses[0]), static_cast<float*>(addresses[1])};
  return launch(reinterpret_cast<const void*>(fold_rows_kernel), params.config, &args, stream);
}

// A single block of exactly kMaxRowThreads threads sums the losses a chunk at a time, and each
// thread takes kPerThread neighbours. It also counts the rows that are not ignored. The order of a
// count does not matter, so the targets are read with coalesced loads instead.
__global__ void __launch_bounds__(kMaxRowThreads)
    total_loss_kernel(const __grid_constant__ RowArgs<TotalLossParams> args) {
  constexpr int kPerThread = kChunk / kMaxRowThreads, kWarps = kMaxRowThreads / kWarp;
  __shared__ float warp_totals[kWarps];
  __shared__ int warp_counts[kWarps];
  const int rows = args.rows.count;
  float total = 0;
  int counted_rows = 0;
  begin_launch(args);
  for (int start = 0; start < rows; start += kChunk) {
    float losses[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int loss_row = start + threadIdx.x * kPerThread + i;
      const int target_row = start + i * kMaxRowThreads + threadIdx.x;
      losses[i] = loss_row < rows ? static_cast<const float*>(args.buffers.input)[loss_row] : 0;
      counted_rows +=
          target_row < rows && args.buffers.target[target_row] != args.rows.ignore_index;
    }
    total += block_tree<Sum, kWarps>(butterfly<Sum>(combine_tree<Sum>(losses)), warp_totals);
    __syncthreads();
  }
  counted_rows = block_tree<Add<int>, kWarps>(butterfly<Add<int>>(counted_rows), warp_counts);
  if (threadIdx.x > 0) return;
  if (args.rows.reduction == rows::Reduction::kMean) total /= float(counted_rows);
  visit_float(args.rows.result,
              [&](auto zero) { *static_cast<decltype(zero)*>(args.buffers.out) = total; });
}

const char* launch_total_loss(const TotalLossParams& params, void* const* addresses, void* stream) {
  const void* kernel = reinterpret_cast<const void*>(total_loss_kernel);
  return launch_row_kernel(kernel, params, addresses, stream);
}

const RegisterLauncher fold("fold_rows", unpacking<FoldRowsParams, launch_fold>);
const RegisterLauncher total_loss("total_loss", unpacking<TotalLossParams, launch_total_loss>);

}  // namespace
}  // namespace redux::cuda
