// The row operators down a short dim that is not the last. Threads along x take neighbouring
// columns, so their loads coalesce, and each holds a run of its column in registers.
#include "common/launcher.h"
#include "cuda/collectives/warp.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {
namespace {

// Its dtypes are chosen at run time: only the loads and stores differ, and the build is shorter.
template <class Program>
class Column : public RowScalars<Program, float> {
  using Scalars = RowScalars<Program, float>;
  using Scalars::at_, Scalars::index_, Scalars::leads_, Scalars::p_, Scalars::present_;

  static constexpr int kPerThread = Program::kReadsGrad ? 16 : 32,
                       kMostParts = kMaxRowThreads / kWarp;
  static constexpr int kBatch = 8;  // A short column skips the batches that it does not reach.

 public:
  REDUX_DEVICE explicit Column(const RowArgs<ColumnsParams>& args) : Scalars(args.rows, args.at) {
    const int64_t wanted = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    present_ = wanted < p_.count, index_ = present_ ? wanted : p_.count - 1;
    leads_ = threadIdx.y == 0, first_ = threadIdx.y * kPerThread, left_ = int(p_.length) - first_;
    const auto [outer, inner] = divide(index_, args.inner);
    start_ = (outer * p_.length + first_) * p_.inner + inner;
    begin_launch(args);
    load(x_, at_.input, Scalars::kPadding);
    if constexpr (Program::kReadsGrad) load(grad_, at_.grad, 0.0f);
  }

  REDUX_DEVICE float at_column(int64_t column) const {
    float value;
    visit_float(p_.element, [&](auto zero) {
      value = static_cast<const decltype(zero)*>(at_.input)[start_ + (column - first_) * p_.inner];
    });
    return value;
  }

  REDUX_DEVICE float max() { return reduce<Max>(combine_tree<Max>(x_)); }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    float totals[kPerThread / kBatch] = {};
    for_each_batch([&](int first) {
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // The padding of a formula with a maximum is -inf, whose `exp` adds nothing.
        values[i] = Program::kTakesMax || first + i < left_ ? evaluate(f, first + i) : 0;
      }
      totals[first / kBatch] = combine_tree<Sum>(values);
    });
    return 0.0f + reduce<Sum>(combine_tree<Sum>(totals));
  }

  template <class F>
  REDUX_DEVICE auto keep(F f) {
    for_each_batch([&](int first) {
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) x_[i] = evaluate(f, i);
    });
    return [](const rows::Element& e) { return e.x; };
  }

  // A formula's last step, so it may overwrite the column.
  template <class F>
  REDUX_DEVICE void write(F f) {
    if (!present_) return;
    keep(f);
    visit_float(p_.result, [&](auto zero) {
      using Out = decltype(zero);
      for_each_element(static_cast<Out*>(at_.out),
                       [&](int i, Out* address) { *address = Out(x_[i]); });
    });
  }

 private:
  template <class Visit>
  REDUX_DEVICE void for_each_batch(Visit visit) const {
#pragma unroll
    for (int first = 0; first < kPerThread; first += kBatch) {
      if (first < left_) visit(first);
    }
  }

  template <class T, class Visit>
  REDUX_DEVICE void for_each_element(T* tensor, Visit visit) const {
    T* const address = tensor + start_;
    const uint32_t step = p_.inner;
    for_each_batch([&](int first) {
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        if (i < left_) visit(i, address + uint64_t(step) * i);
      }
    });
  }

  // All loads are issued before any is converted.
  REDUX_DEVICE void load(float (&values)[kPerThread], const void* tensor, float padding) const {
    visit_float(p_.element, [&](auto zero) {
      using In = decltype(zero);
      uint32_t words[kPerThread];
#pragma unroll
      for (uint32_t& word : words) word = same_bits<Bits<In>>(In(padding));
      for_each_element(static_cast<const Bits<In>*>(tensor),
                       [&](int i, const Bits<In>* address) { words[i] = *address; });
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) values[i] = same_bits<In>(Bits<In>(words[i]));
    });
  }

  template <class F>
  REDUX_DEVICE float evaluate(F f, int i) const {
    return f(rows::Element{x_[i], Program::kReadsGrad ? grad_[i] : 0, 1, 0, first_, i});
  }

  // Down y: within a warp, and then across the parts of the block.
  template <class Combiner>
  REDUX_DEVICE float reduce(float subtree) {
    __shared__ float shared[Program::kMostReductions][kMaxRowThreads];
    float* const subtrees = shared[reductions_++] + threadIdx.x;
    const int width = blockDim.x, per_part = width < kWarp ? log2_of(kWarp) - log2_of(width) : 0;
#pragma unroll 1
    for (int offset = width; offset < kWarp; offset *= 2)
      subtree = Combiner::combine(subtree, shuffle_xor(subtree, offset));
    const int parts = blockDim.y >> per_part, part = threadIdx.y >> per_part;
    if (parts == 1) return subtree;
    if (part << per_part == threadIdx.y) subtrees[part * width] = subtree;
    __syncthreads();
    float fours[kMostParts / 4];
#pragma unroll
    for (int first = 0; first < kMostParts; first += 4) {
      fours[first / 4] = Combiner::identity();
      if (first >= parts) continue;
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = first + i < parts ? subtrees[(first + i) * width] : Combiner::identity();
      fours[first / 4] = combine_tree<Combiner>(values);
    }
    return combine_tree<Combiner>(fours);
  }

  int64_t start_;
  int first_, left_, reductions_ = 0;
  float x_[kPerThread], grad_[kPerThread];
};

template <class Program>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    column_kernel(const __grid_constant__ RowArgs<ColumnsParams> args) {
  Column<Program> column(args);
  Program::run(column);
}

const char* launch_columns(const ColumnsParams& params, void* const* buffers, void* stream) {
  const void* kernel = visit_program(params.rows, [](auto program) -> const void* {
    if constexpr (decltype(program)::kNorm) {
      return nullptr;  // A norm is over the last dims.
    } else {
      return reinterpret_cast<const void*>(column_kernel<decltype(program)>);
    }
  });
  RowArgs<ColumnsParams> args{params, {params.rows.places, buffers}};
  return launch(kernel, params.config, &args, stream);
}

const RegisterLauncher launcher("columns", unpacking<ColumnsParams, launch_columns>);

}  // namespace
}  // namespace redux::cuda
