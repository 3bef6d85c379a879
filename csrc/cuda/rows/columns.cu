// The row operators down the short columns of an (outer, length, inner) tensor, held in registers.
//
// Threads along x take neighbouring columns, so that their loads coalesce. Threads along y take
// consecutive runs of a column, where a run is the 16 or 32 elements that one thread holds.
// `blockDim.x` must be a power of two, and a block must consist of whole warps.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as a few passes over
// a row. A Row class holds the data between those passes, and formulas.h says what its public
// methods do.
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum. A column here is shorter than a chunk, and each run is a
// subtree.
#include "common/launcher.h"
#include "cuda/collectives/warp.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {
namespace {

// The Row class for one column. Its dtypes are chosen at run time, since only the loads and stores
// depend on them, and fewer instances compile faster.
template <class Passes>
class Column : public RowBase<Passes, float> {
  using Base = RowBase<Passes, float>;
  using Base::buffers_, Base::in_range_, Base::is_leader_, Base::row_index_, Base::rows_;

  static constexpr int kRun = Passes::kReadsGrad ? 16 : 32;  // The elements of one thread.
  static constexpr int kBatch = 8;  // A run skips the batches that lie past the column's end.
  static constexpr int kMaxWarps = kMaxRowThreads / kWarp;

 public:
  REDUX_DEVICE explicit Column(const RowArgs<ColumnsParams>& args) : Base(args.rows, args.buffers) {
    const int64_t column = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    in_range_ = column < rows_.count;
    row_index_ = in_range_ ? column : rows_.count - 1;
    is_leader_ = threadIdx.y == 0;
    run_start_ = threadIdx.y * kRun;
    elements_left_ = int(rows_.length) - run_start_;
    const auto [outer, inner] = divide(row_index_, args.inner);
    run_offset_ = (outer * rows_.length + run_start_) * rows_.inner + inner;
    begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
    load(x_, buffers_.input, Base::kPadding);
    if constexpr (Passes::kReadsGrad) load(grad_, buffers_.grad, /*padding=*/0.0f);
  }

  REDUX_DEVICE float x_at(int64_t position) const {
    float value;
    visit_float(rows_.element, [&](auto zero) {
      const auto* input = static_cast<const decltype(zero)*>(buffers_.input);
      value = input[run_offset_ + (position - run_start_) * rows_.inner];
    });
    return value;
  }

  REDUX_DEVICE float max() { return across_runs<Max>(combine_tree<Max>(x_)); }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    float totals[kRun / kBatch] = {};
    for_each_batch([&](int first) {
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // The padding of a formula with a maximum is -inf, whose `exp` adds nothing.
        values[i] = Passes::kTakesMax || first + i < elements_left_ ? evaluate(f, first + i) : 0;
      }
      totals[first / kBatch] = combine_tree<Sum>(values);
    });
    return 0.0f + across_runs<Sum>(combine_tree<Sum>(totals));
  }

  // The cached values take the place of `x`.
  template <class F>
  REDUX_DEVICE auto cache(F f) {
    for_each_batch([&](int first) {
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) x_[i] = evaluate(f, i);
    });
    return [](const rows::Element& element) { return element.x; };
  }

  // This is a formula's last pass, so it may overwrite `x`.
  template <class F>
  REDUX_DEVICE void write(F f) {
    if (!in_range_) return;
    cache(f);
    visit_float(rows_.result, [&](auto zero) {
      using Out = decltype(zero);
      for_each_element(static_cast<Out*>(buffers_.out),
                       [&](int i, Out* address) { *address = Out(x_[i]); });
    });
  }

 private:
  // Calls `visit` with the first index of each batch of the run that has any elements.
  template <class Visit>
  REDUX_DEVICE void for_each_batch(Visit visit) const {
#pragma unroll
    for (int first = 0; first < kRun; first += kBatch) {
      if (first < elements_left_) visit(first);
    }
  }

  // Calls `visit(index, address)` for each element of this thread's run in `tensor`.
  template <class T, class Visit>
  REDUX_DEVICE void for_each_element(T* tensor, Visit visit) const {
    T* const address = tensor + run_offset_;
    const uint32_t stride = rows_.inner;
    for_each_batch([&](int first) {
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        if (i < elements_left_) visit(i, address + uint64_t(stride) * i);
      }
    });
  }

  // Loads this thread's run. All the loads are issued before any is converted.
  REDUX_DEVICE void load(float (&values)[kRun], const void* tensor, float padding) const {
    visit_float(rows_.element, [&](auto zero) {
      using In = decltype(zero);
      uint32_t words[kRun];
#pragma unroll
      for (uint32_t& word : words) word = same_bits<Bits<In>>(In(padding));
      for_each_element(static_cast<const Bits<In>*>(tensor),
                       [&](int i, const Bits<In>* address) { words[i] = *address; });
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = same_bits<In>(Bits<In>(words[i]));
    });
  }

  template <class F>
  REDUX_DEVICE float evaluate(F f, int i) const {
    return f(rows::Element{x_[i], Passes::kReadsGrad ? grad_[i] : 0, /*weight=*/1, /*bias=*/0,
                           run_start_, i});
  }

  // Combines the totals of a column's runs, and returns the result to all its threads. The runs
  // within one warp are combined by shuffles, and then the column's warps through shared memory.
  // For example, in a block 8 columns wide, lanes 0, 8, 16 and 24 hold four runs of one column, so
  // the shuffles have the offsets 8 and 16.
  template <class Combiner>
  REDUX_DEVICE float across_runs(float total) {
    __shared__ float shared[Passes::kMaxReductions][kMaxRowThreads];
    float* const warp_totals = shared[reductions_made_++] + threadIdx.x;
    const int width = blockDim.x;
    const int log2_runs_per_warp = width < kWarp ? log2_of(kWarp) - log2_of(width) : 0;
#pragma unroll 1
    for (int offset = width; offset < kWarp; offset *= 2)
      total = Combiner::combine(total, shuffle_xor(total, offset));
    const int warps = blockDim.y >> log2_runs_per_warp, warp = threadIdx.y >> log2_runs_per_warp;
    if (warps == 1) return total;
    if (warp << log2_runs_per_warp == threadIdx.y) warp_totals[warp * width] = total;
    __syncthreads();
    // Four warps are taken at a time, so that a column with few of them skips the rest.
    float fours[kMaxWarps / 4];
#pragma unroll
    for (int first = 0; first < kMaxWarps; first += 4) {
      fours[first / 4] = Combiner::identity();
      if (first >= warps) continue;
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = first + i < warps ? warp_totals[(first + i) * width] : Combiner::identity();
      fours[first / 4] = combine_tree<Combiner>(values);
    }
    return combine_tree<Combiner>(fours);
  }

  int64_t run_offset_;  // The index of the run's first element in each tensor.
  // The run's first position in the column, and the column's elements from that position on.
  int run_start_, elements_left_;
  int reductions_made_ = 0;
  float x_[kRun], grad_[kRun];
};

template <class Passes>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    column_kernel(const __grid_constant__ RowArgs<ColumnsParams> args) {
  Column<Passes> column(args);
  Passes::run(column);
}

const char* launch_columns(const ColumnsParams& params, void* const* addresses, void* stream) {
  const void* kernel = visit_passes(params.rows, [](auto passes) -> const void* {
    if constexpr (decltype(passes)::kNorm) {
      return nullptr;  // A norm is always over the last dims.
    } else {
      return reinterpret_cast<const void*>(column_kernel<decltype(passes)>);
    }
  });
  return launch_row_kernel(kernel, params, addresses, stream);
}

const RegisterLauncher launcher("columns", unpacking<ColumnsParams, launch_columns>);

}  // namespace
}  // namespace redux::cuda
