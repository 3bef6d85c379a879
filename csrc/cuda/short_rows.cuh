// Rows of up to 32 packs: a lane to a pack, and several rows in flight in each group of lanes.
#pragma once

#include "cuda/reduce_params.cuh"

namespace redux::cuda {

constexpr int kRowsPerGroup = 4;

// Block: (lanes of a row, groups in a warp, warps).
template <class R, bool kAligned>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    short_rows(const __grid_constant__ ReduceParams p) {
  using Element = typename R::Element;
  const int lane = threadIdx.x, lanes = blockDim.x, groups = blockDim.y;
  const int64_t warp = int64_t(blockIdx.x) * blockDim.z + threadIdx.z;
  const int64_t first_row = warp * (groups * kRowsPerGroup) + threadIdx.y;
  const int rows_left = smaller<int64_t>(p.rows.value - first_row, groups * kRowsPerGroup);
  const int bytes_left = int(p.geometry.length) * int(sizeof(Element)) - lane * kPackBytes;
  const Pack padding = repeated(R::padding());

  const char* addresses[kRowsPerGroup];
  int bytes[kRowsPerGroup];
  Pack packs[kRowsPerGroup];
#pragma unroll
  for (int i = 0; i < kRowsPerGroup; ++i) {
    addresses[i] = p.row_address<Element>(first_row + i * groups) + lane * kPackBytes;
    bytes[i] = i * groups < rows_left ? bytes_left : 0;
    packs[i] = padding;
  }
  begin_launch(p.shape);
  load_packs<Element, kAligned ? Access::kAligned : Access::kShifted>(packs, addresses, bytes,
                                                                      p.span());

  typename R::Acc totals[kRowsPerGroup];
#pragma unroll
  for (int i = 0; i < kRowsPerGroup; ++i) {
    const Pack pack = kAligned ? packs[i] : splice(packs[i], padding, bytes_left);
    totals[i] = reduce_words<R>(pack, lane * kPerPack<Element>);
  }
  combine_lanes<R>(totals, lanes);

  // Lanes store different rows, so that the warp's results leave in few instructions.
#pragma unroll 1
  for (int i = lane; i < kRowsPerGroup && i * groups < rows_left; i += lanes) {
    auto total = totals[0];
#pragma unroll
    for (int j = 1; j < kRowsPerGroup; ++j) {
      if (i == j) total = totals[j];
    }
    p.store_result<R>(first_row + i * groups, total);
  }
}

}  // namespace redux::cuda
