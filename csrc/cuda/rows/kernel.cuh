// The one CUDA kernel of the row operators. A group of lanes holds a tile of its row in registers,
// several vectors to a lane. A longer row takes more warps, then a cluster of blocks; past that, a
// block streams it a chunk at a time.
#pragma once

#include "common/rows/formulas.h"
#include "cuda/collectives/block.cuh"
#include "cuda/collectives/cluster.cuh"
#include "cuda/memory/writer.cuh"
#include "cuda/rows/arguments.h"

namespace redux::cuda {

constexpr int kMaxRowThreads = 512, kMaxClusterWarps = 16 * kMaxRowThreads / kWarp;

template <class Program, class In, class Out, RowsKernel kKernel>
class Row {
  static constexpr bool kAligned = kKernel == RowsKernel::kAligned;
  static constexpr bool kStreamed = kKernel == RowsKernel::kStreamed;
  static constexpr int kPerThread = Program::kReadsGrad ? 16 : 32;
  static constexpr int kWidth = kPerVector<In>, kVectors = kPerThread / kWidth;
  static constexpr int kWarpsPerChunk = kChunk / (kPerThread * kWarp);

 public:
  REDUX_DEVICE explicit Row(const RowsArgs& args)
      : p_(args.rows),
        at_(args.at),
        lanes_(smaller(int(blockDim.x), kWarp)),
        lane_(threadIdx.x % kWarp) {
    int64_t group = blockIdx.x;
    int thread = threadIdx.x;
#if __CUDA_ARCH__ >= 900
    clustered_ = !kStreamed && args.config.cluster_blocks > 1;
    if (clustered_) group = __clusterIdx().x, thread += __clusterRelativeBlockRank() * blockDim.x;
#endif
    // Spare threads repeat the last row, so that all reach each shuffle and barrier.
    const int64_t wanted = group * blockDim.y + threadIdx.y;
    index_ = smaller(wanted, p_.count - 1);
    writes_ = wanted == index_, leads_ = writes_ && thread == 0;
    first_ = (thread - lane_) * kPerThread + lane_ * kWidth;
    begin_launch(args);
    if constexpr (!kStreamed) load(0);
#if __CUDA_ARCH__ >= 900
    if (clustered_) {
      for (int i = 0; i < Program::kMostReductions; ++i)
        Inbox<float>(barrier(i)).open(warps_in_cluster());
      sync_cluster();
    }
#endif
  }

  REDUX_DEVICE float n() const { return float(p_.length); }
  REDUX_DEVICE float constant() const { return float(p_.constant); }
  REDUX_DEVICE float row_grad() const { return at_.row_grad[index_]; }

  REDUX_DEVICE int64_t target() const {
    const int64_t target = at_.target[index_];
    if (target == p_.ignore_index) return -1;
    if (target >= 0 && target < p_.length) return target;
    if (leads_)
      __assert_fail("redux::cross_entropy: a target is out of bounds", __FILE__, __LINE__, "");
    return -1;
  }

  REDUX_DEVICE float at_column(int64_t column) const {
    return static_cast<const In*>(at_.input)[index_ * p_.input_stride + column];
  }

  template <class F>
  REDUX_DEVICE float max(F f) {
    return reduce<Extreme<float, true>>(f);
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    return reduce<Add<float>>(f);
  }

  // The compiler keeps the values in registers by itself.
  template <class F>
  REDUX_DEVICE F keep(F f) const {
    return f;
  }

  template <class F>
  REDUX_DEVICE void write(F f) {
    write_to(static_cast<Out*>(at_.out), f);
  }

  template <class F>
  REDUX_DEVICE void write_weight_terms(F f) {
    if (at_.weight_terms) write_to(at_.weight_terms, f);
  }

  REDUX_DEVICE void write_one(float value) const {
    if (leads_) static_cast<Out*>(at_.out)[index_] = Out(value);
  }

 private:
  static REDUX_DEVICE uint64_t* barrier(int reduction) {
    __shared__ uint64_t barriers[Program::kMostReductions];
    return barriers + reduction;
  }

  // Of this thread's vector `v`, from the start of what is loaded.
  REDUX_DEVICE int offset(int v) const { return first_ + v * lanes_ * kWidth; }

  // Elements from there to the row's end.
  REDUX_DEVICE int left(int v) const { return left_ - offset(v); }

  REDUX_DEVICE void load(Vector (&vectors)[kVectors], const void* base, int64_t stride) const {
    const In* row = static_cast<const In*>(base) + index_ * stride + start_;
    const Reader reader(static_cast<const char*>(base),
                        ((p_.count - 1) * stride + p_.length) * sizeof(In), false);
    Request requests[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      requests[v] = {reinterpret_cast<const char*>(row + offset(v)), left(v) * int(sizeof(In))};
      if constexpr (kAligned)
        vectors[v] = left(v) > 0 ? reader.aligned(requests[v].address) : Vector{};
    }
    if constexpr (!kAligned) reader.anywhere<In>(vectors, requests);
  }

  REDUX_DEVICE void load(int64_t start) {
    start_ = start, left_ = smaller<int64_t>(p_.length - start, 1 << 24);
    load(x_, at_.input, p_.input_stride);
    if constexpr (Program::kReadsGrad) load(grad_, at_.grad, p_.grad_stride);
  }

  template <class Tile>
  REDUX_DEVICE void for_each_tile(Tile tile) {
    if constexpr (kStreamed) {
#pragma unroll 1
      for (int64_t start = 0; start < p_.length; start += kChunk) load(start), tile();
    } else {
      tile();
    }
  }

  template <class T>
  REDUX_DEVICE void load_parameter(float (&values)[kWidth], const T* address, int count) const {
    if (kAligned || count >= kWidth) {
#pragma unroll
      for (int i = 0; i < kWidth; i += kPerVector<T>) {
        const Vector vector = load_aligned(reinterpret_cast<const char*>(address + i));
#pragma unroll
        for (int j = 0; j < kPerVector<T>; ++j) values[i + j] = widened<T>(vector, j);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < count) values[i] = address[i];
      }
    }
  }

  // The compiler drops the loads of a parameter that the pass does not use.
  REDUX_DEVICE void parameter(float (&values)[kWidth], const void* base, Scalar dtype,
                              float neutral, int v) const {
#pragma unroll
    for (float& value : values) value = neutral;
    if (!Program::kNorm || base == nullptr || left(v) <= 0) return;
    if (sizeof(In) == 4 || dtype == Scalar::kF32) {
      load_parameter(values, static_cast<const float*>(base) + start_ + offset(v), left(v));
    } else {
      load_parameter(values, static_cast<const In*>(base) + start_ + offset(v), left(v));
    }
  }

  template <class F>
  REDUX_DEVICE void evaluate(float (&values)[kWidth], F f, int v) const {
    float weights[kWidth], biases[kWidth];
    parameter(weights, at_.weight, p_.weight, 1.0f, v);
    parameter(biases, at_.bias, p_.bias, -0.0f, v);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float grad = Program::kReadsGrad ? widened<In>(grad_[v], i) : 0;
      values[i] = f(rows::Element{widened<In>(x_[v], i), grad, weights[i], biases[i],
                                  start_ + (offset(v) + i)});
    }
  }

  template <class Combiner, class F>
  REDUX_DEVICE float reduce_tile(F f) const {
    float totals[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float values[kWidth];
      evaluate(values, f, v);
      totals[v] = left(v) > 0 ? combine_tree<Combiner>(values) : Combiner::identity();
      if (!kAligned && left(v) > 0 && left(v) < kWidth) {
#pragma unroll
        for (int i = 1; i < kWidth; ++i) values[i] = i < left(v) ? values[i] : Combiner::identity();
        totals[v] = combine_tree<Combiner>(values);
      }
    }
    if constexpr (!Combiner::kOrdered)
      return warp_reduce<Combiner>(combine_tree<Combiner>(totals), lanes_);
    warp_reduce<Combiner>(totals, lanes_);
    return combine_tree<Combiner>(totals);
  }

  template <class Combiner, class F>
  REDUX_DEVICE float reduce(F f) {
    // Each reduction has its own, so that none waits for the one before to be read.
    __shared__ __align__(16) float subtrees[Program::kMostReductions][kMaxClusterWarps];
    const int reduction = reductions_++, warps = blockDim.x / kWarp;
    float total = Combiner::identity();
    for_each_tile([&] {
      float subtree = reduce_tile<Combiner>(f);
      if (clustered_) {
#if __CUDA_ARCH__ >= 900
        subtree = cluster_reduce<Combiner, kWarpsPerChunk>(
            subtree, Inbox<float>(barrier(reduction)), subtrees[reduction]);
#endif
      } else if (warps > 1) {
        subtree = block_reduce<Combiner>(subtree, subtrees[reduction] + threadIdx.y * warps,
                                         kWarpsPerChunk);
        if constexpr (kStreamed) __syncthreads();
      }
      total = Combiner::combine(total, subtree);
    });
    return total;
  }

  template <class T, class F>
  REDUX_DEVICE void write_to(T* out, F f) {
    for_each_tile([&] {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        float values[kWidth];
        evaluate(values, f, v);
        T* address = out + index_ * p_.length + start_ + offset(v);
        if constexpr (kAligned) {
          if (writes_ && left(v) > 0) store_words(address, rounded<T>(values));
        } else {
          store_anywhere(address, rounded<T>(values), writes_ ? left(v) : 0, lane_, lanes_);
        }
      }
    });
  }

  const rows::Rows& p_;
  const rows::Buffers& at_;
  const int lanes_, lane_;
  bool clustered_ = false, writes_, leads_;
  int64_t index_, start_;
  int first_, left_, reductions_ = 0;
  Vector x_[kVectors], grad_[kVectors];
};

// Two blocks leave a thread 64 registers, which a norm's backward would overflow.
template <class Program, class In, class Out, RowsKernel kKernel>
__global__ void __launch_bounds__(kMaxRowThreads, Program::kNorm&& Program::kBackward ? 1 : 2)
    row_kernel(const __grid_constant__ RowsArgs args) {
  Row<Program, In, Out, kKernel> row(args);
  Program::run(row);
}

template <class Program, class In, class Out>
const void* row_kernel_for(RowsKernel kernel) {
  switch (kernel) {
    case RowsKernel::kAligned:
      return reinterpret_cast<const void*>(row_kernel<Program, In, Out, RowsKernel::kAligned>);
    case RowsKernel::kShifted:
      return reinterpret_cast<const void*>(row_kernel<Program, In, Out, RowsKernel::kShifted>);
    case RowsKernel::kStreamed:
      return reinterpret_cast<const void*>(row_kernel<Program, In, Out, RowsKernel::kStreamed>);
  }
  return nullptr;
}

// Only a softmax has two dtypes: its forward may widen, and then its backward narrows.
template <class In>
const void* find_rows_kernel(const RowsParams& params) {
  return visit_program(params.rows, [&](auto program) {
    using Program = decltype(program);
    const Scalar result = params.rows.result;
    if constexpr (Program::kSoftmax && Program::kBackward && sizeof(In) == 4) {
      if (result == Scalar::kF16) return row_kernel_for<Program, In, Half>(params.kernel);
      if (result == Scalar::kBF16) return row_kernel_for<Program, In, BFloat16>(params.kernel);
    } else if constexpr (Program::kSoftmax && !Program::kBackward) {
      if (result == Scalar::kF32) return row_kernel_for<Program, In, float>(params.kernel);
    }
    constexpr bool kWide = Program::kFormula == rows::Formula::kCrossEntropy && !Program::kBackward;
    return row_kernel_for<Program, In, std::conditional_t<kWide, float, In>>(params.kernel);
  });
}

}  // namespace redux::cuda
