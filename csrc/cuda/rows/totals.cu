// The small launches that follow a row kernel, and add up what it wrote for each row or group.
#include "common/launcher.h"
#include "cuda/collectives/block.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {
namespace {

struct FoldRowsArgs : FoldRowsParams {
  const float* values;
  float* totals;
};

__global__ void fold_rows_kernel(const __grid_constant__ FoldRowsArgs args) {
  const int64_t column = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  begin_launch(args);
  if (column >= args.width) return;
  float total = 0;
#pragma unroll 16
  for (int64_t chunk = 0; chunk < args.chunks; ++chunk)
    total += args.values[chunk * args.width + column];
  args.totals[column] = total;
}

const char* launch_fold(const FoldRowsParams& params, void* const* buffers, void* stream) {
  FoldRowsArgs args{params, static_cast<const float*>(buffers[0]), static_cast<float*>(buffers[1])};
  return launch(reinterpret_cast<const void*>(fold_rows_kernel), params.config, &args, stream);
}

// Its threads take a chunk at a time.
__global__ void __launch_bounds__(kMaxRowThreads)
    total_loss_kernel(const __grid_constant__ RowArgs<TotalLossParams> args) {
  constexpr int kPerThread = kChunk / kMaxRowThreads, kWarps = kMaxRowThreads / kWarp;
  __shared__ float subtrees[kWarps];
  __shared__ int counts[kWarps];
  const int rows = args.rows.count;
  float total = 0;
  int counted = 0;
  begin_launch(args);
  for (int start = 0; start < rows; start += kChunk) {
    float losses[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int row = start + threadIdx.x * kPerThread + i,
                any = start + i * kMaxRowThreads + threadIdx.x;
      losses[i] = row < rows ? static_cast<const float*>(args.at.input)[row] : 0;
      counted += any < rows && args.at.target[any] != args.rows.ignore_index;
    }
    total += block_tree<Sum, kWarps>(butterfly<Sum>(combine_tree<Sum>(losses)), subtrees);
    __syncthreads();
  }
  counted = block_tree<Add<int>, kWarps>(butterfly<Add<int>>(counted), counts);
  if (threadIdx.x > 0) return;
  if (args.rows.reduction == rows::Reduction::kMean) total /= float(counted);
  visit_float(args.rows.result,
              [&](auto zero) { *static_cast<decltype(zero)*>(args.at.out) = total; });
}

const char* launch_total_loss(const TotalLossParams& params, void* const* buffers, void* stream) {
  RowArgs<TotalLossParams> args{params, {params.rows.places, buffers}};
  return launch(reinterpret_cast<const void*>(total_loss_kernel), params.config, &args, stream);
}

const RegisterLauncher fold("fold_rows", unpacking<FoldRowsParams, launch_fold>);
const RegisterLauncher total_loss("total_loss", unpacking<TotalLossParams, launch_total_loss>);

}  // namespace
}  // namespace redux::cuda
