// The passes over one row on a GPU. A group of lanes holds a tile of the row in registers. A longer
// row takes more warps, then a cluster of blocks; past that, a block streams it a chunk at a time.
#pragma once

#include "common/rows/formulas.h"
#include "cuda/collectives/block.cuh"
#include "cuda/collectives/cluster.cuh"
#include "cuda/memory/tile.cuh"
#include "cuda/rows/arguments.cuh"
#include "cuda/rows/subtree_stack.cuh"

namespace redux::cuda {

constexpr int kMaxClusterWarps = 16 * kMaxRowThreads / kWarp;

// Of a thread's elements: NaN if any is. 16-bit ones are compared two at a time.
template <class T, int kCount>
REDUX_DEVICE float greatest(const Vector (&vectors)[kCount]) {
  using Max = Extreme<float, true>;
  Vector top = vectors[0];
  float values[kPerVector<T>];
#if __CUDA_ARCH__ >= 800
  constexpr bool kInPairs = sizeof(T) == 2;
#pragma unroll
  for (int i = 4; kInPairs && i < 4 * kCount; ++i) {
    if constexpr (std::is_same_v<T, Half>) {
      asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(top.word[i % 4]) : "r"(vectors[i / 4].word[i % 4]));
    } else {
      asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(top.word[i % 4]) : "r"(vectors[i / 4].word[i % 4]));
    }
  }
#else
  constexpr bool kInPairs = false;
#endif
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) {
    values[i] = widened<T>(top, i);
#pragma unroll
    for (int v = 1; !kInPairs && v < kCount; ++v)
      values[i] = Max::combine(values[i], widened<T>(vectors[v], i));
  }
  return combine_tree<Max>(values);
}

template <class Program, class In, class Out, RowsKernel kKernel>
class Row : public RowScalars {
  static constexpr bool kAligned = kKernel == RowsKernel::kAligned;
  static constexpr bool kStreamed = kKernel == RowsKernel::kStreamed;
  static constexpr bool kGrouped = Program::kParameterGrads && !kStreamed;
  // What fits 32 registers. `exp` leaves few instructions for a thread's own overhead, so a formula
  // that keeps no floats takes twice as many 16-bit elements.
  static constexpr int kPerThread = Program::kReadsGrad                      ? 16
                                    : Program::kTakesMax && !Program::kKeeps ? 128 / sizeof(In)
                                                                             : 32;
  static constexpr int kWidth = kPerVector<In>, kStripes = kPerThread / kWidth;
  static constexpr int kWarpsPerChunk = kChunk / (kPerThread * kWarp);

 public:
  using Stack = SubtreeStack<kPerThread, Program::kParameterGrads == 1 ? 2 : 1>;

  REDUX_DEVICE Row(const RowsArgs& args, typename Stack::Memory* memory)
      : RowScalars(args.rows, args.at), group_(kGrouped ? args.group : 1), memory_(memory) {
    uint32_t block = blockIdx.x;
    int thread = threadIdx.x;
#if __CUDA_ARCH__ >= 900
    clustered_ = !kStreamed && args.config.cluster_blocks > 1;
    if (clustered_) block = __clusterIdx().x, thread += __clusterRelativeBlockRank() * blockDim.x;
#endif
    tile_.lanes = smaller(int(blockDim.x), kWarp), tile_.lane = threadIdx.x % kWarp;
    tile_.start = (thread - tile_.lane) * kPerThread;
    group_index_ = int64_t(block) * blockDim.y + threadIdx.y, leads_ = thread == 0;
    begin_launch(args);
    begin_row();
#pragma unroll
    for (int s = 0; kGrouped && s < kStripes; ++s) {
      parameter(weights_[s], tile_.left(s) > 0 ? at_.weight : nullptr, p_.weight, 1.0f, s);
    }
#if __CUDA_ARCH__ >= 900
    if (clustered_) {
      for (int i = 0; i < Program::kMostReductions; ++i)
        Inbox<float>(barrier(i)).open(warps_in_cluster());
      sync_cluster();
    }
#endif
  }

  // Moves on within the group, if it has another row.
  REDUX_DEVICE bool next() {
    if (!kGrouped || ++step_ == group_) return false;
    return begin_row(), true;
  }

  REDUX_DEVICE float at_column(int64_t column) const {
    return static_cast<const In*>(at_.input)[index_ * p_.input_stride + column];
  }

  REDUX_DEVICE float max() {
    using Max = Extreme<float, true>;
    return reduce<Max>([&] {
      const float own = greatest<In>(x_);
      return tile_.lanes == kWarp ? butterfly<Max>(own) : warp_reduce<Max>(own, tile_.lanes);
    });
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    return reduce<Add<float>>([&] { return sum_tile(f); });
  }

  template <class F>
  REDUX_DEVICE auto keep(F f) {
    if constexpr (kStreamed) {
      return f;
    } else {
#pragma unroll
      for (int s = 0; s < kStripes; ++s) {
        if (tile_.left(s) > 0) evaluate(kept_[s], f, s);
      }
      has_kept_ = true;
      return [](const rows::Element& e) { return e.x; };
    }
  }

  template <class F>
  REDUX_DEVICE void write(F f) {
    write_to(static_cast<Out*>(at_.out) + index_ * p_.length, present_, f);
  }

  template <class F>
  REDUX_DEVICE void add_to(int which, F f) {
    if (!at_.parameter_grads) return;
    const bool owned = group_index_ * group_ < p_.count;
    float* const subtree =
        at_.parameter_grads + (group_index_ * Program::kParameterGrads + which) * p_.length;
    if constexpr (kStreamed) {
      write_to(subtree, owned, f);
    } else {
      typename Stack::Level terms{};
#pragma unroll
      for (int s = 0; s < kStripes; ++s) {
        if (present_) evaluate(terms.column + s * kWidth, f, s);
      }
      if (stacks_[which].push(terms, step_, group_, memory_[which])) {
        store(subtree, owned,
              [&](int s) { return rounded<float, kWidth>(terms.column + s * kWidth); });
      }
    }
  }

 private:
  static REDUX_DEVICE uint64_t* barrier(int reduction) {
    __shared__ uint64_t barriers[Program::kMostReductions];
    return barriers + reduction;
  }

  REDUX_DEVICE void begin_row() {
    select_row(group_index_ * group_ + step_);
    reductions_ = 0;
    if constexpr (!kStreamed) load(0);
  }

  REDUX_DEVICE void load(Vector (&vectors)[kStripes], const void* base, int64_t stride) const {
    const In* const row = static_cast<const In*>(base) + index_ * stride + start_;
    load_tile<kAligned>(vectors, tile_, row, In(Program::kTakesMax ? -INFINITY : 0.0f),
                        static_cast<const char*>(base),
                        ((p_.count - 1) * stride + p_.length) * sizeof(In));
    if (kGrouped && step_ + 1 < group_ && index_ + 1 < p_.count) {
#pragma unroll
      for (int s = 0; s < kStripes; ++s) {
        if (tile_.left(s) > 0)
          prefetch(reinterpret_cast<const char*>(row + stride + tile_.offset(s)));
      }
    }
  }

  REDUX_DEVICE void load(int64_t start) {
    start_ = start, tile_.end = kStreamed ? smaller(p_.length - start, kChunk) : p_.length;
    load(x_, at_.input, p_.input_stride);
    if constexpr (Program::kReadsGrad) load(grad_, at_.grad, p_.grad_stride);
  }

  template <class Visit>
  REDUX_DEVICE void for_each_tile(Visit visit) {
    if constexpr (kStreamed) {
#pragma unroll 1
      for (int64_t start = 0; start < p_.length; start += kChunk) load(start), visit();
    } else {
      visit();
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
      for (int i = 0; i < kWidth; ++i) values[i] = i < count ? float(address[i]) : 0;
    }
  }

  // The compiler drops the loads of a parameter that the pass does not use.
  REDUX_DEVICE void parameter(float (&values)[kWidth], const void* base, Scalar dtype,
                              float neutral, int s) const {
    if (!Program::kNorm || base == nullptr) {
#pragma unroll
      for (float& value : values) value = neutral;
    } else if (sizeof(In) == 4 || dtype == Scalar::kF32) {
      load_parameter(values, static_cast<const float*>(base) + start_ + tile_.offset(s),
                     tile_.left(s));
    } else {
      load_parameter(values, static_cast<const In*>(base) + start_ + tile_.offset(s),
                     tile_.left(s));
    }
  }

  // For this thread's vector of stripe `s`, which must start within the row unless kGrouped.
  template <class F>
  REDUX_DEVICE void evaluate(float* values, F f, int s) const {
    float weights[kWidth], biases[kWidth];
    parameter(weights, kGrouped ? nullptr : at_.weight, p_.weight, 1.0f, s);
    parameter(biases, Program::kBackward ? nullptr : at_.bias, p_.bias, -0.0f, s);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float x = has_kept_ ? kept_[s][i] : widened<In>(x_[s], i);
      const float grad = Program::kReadsGrad ? widened<In>(grad_[s], i) : 0;
      values[i] = f(rows::Element{x, grad, kGrouped ? weights_[s][i] : weights[i], biases[i],
                                  start_ + tile_.offset(s), i});
    }
  }

  template <class F>
  REDUX_DEVICE float sum_tile(F f) const {
    float totals[kStripes] = {};
#pragma unroll
    for (int s = 0; s < kStripes; ++s) {
      // Without the branch, later passes reuse this one's values. A group has the registers.
      if (!kGrouped && tile_.left(s) <= 0) continue;
      float values[kWidth];
      evaluate(values, f, s);
      // The padding of a formula with a maximum is -inf, whose `exp` adds nothing.
      if (!kAligned && !Program::kTakesMax && tile_.left(s) < kWidth) {
#pragma unroll
        for (int i = 1; i < kWidth; ++i) values[i] = i < tile_.left(s) ? values[i] : 0;
      }
      totals[s] = tile_.left(s) > 0 ? combine_tree<Add<float>>(values) : 0;
    }
    if (tile_.lanes == kWarp) return warp_reduce_striped<Add<float>>(totals, tile_.lane);
    warp_reduce<Add<float>>(totals, tile_.lanes);
    return combine_tree<Add<float>>(totals);
  }

  template <class Combiner, class ReduceTile>
  REDUX_DEVICE float reduce(ReduceTile reduce_tile) {
    // Each reduction has its own, so that none waits for the one before to be read. A group's next
    // row finds it free, since a norm's backward has at least two.
    __shared__ __align__(16) float subtrees[Program::kMostReductions][kMaxClusterWarps];
    const int reduction = reductions_++, warps = blockDim.x / kWarp;
    float total = Combiner::identity();
    for_each_tile([&] {
      float subtree = reduce_tile();
      if (clustered_) {
#if __CUDA_ARCH__ >= 900
        subtree = cluster_reduce<Combiner, kWarpsPerChunk>(
            subtree, Inbox<float>(barrier(reduction)), subtrees[reduction]);
#endif
      } else if (warps > 1) {
        subtree = block_reduce<Combiner, kWarpsPerChunk, kMaxRowThreads / kWarp>(
            subtree, subtrees[reduction] + threadIdx.y * warps);
        if constexpr (kStreamed) __syncthreads();
      }
      total = Combiner::combine(total, subtree);
    });
    return total;
  }

  template <class T, class Produce>
  REDUX_DEVICE void store(T* row, bool wanted, Produce produce) const {
    auto tile = tile_;
    if (!wanted) tile.end = 0;
    store_tile<kAligned>(row + start_, tile, produce);
  }

  template <class T, class F>
  REDUX_DEVICE void write_to(T* row, bool wanted, F f) {
    for_each_tile([&] {
      store(row, wanted, [&](int s) {
        float values[kWidth];
        evaluate(values, f, s);
        return rounded<T, kWidth>(values);
      });
    });
  }

  const int group_;
  typename Stack::Memory* const memory_;
  Tile<kStripes, kWidth> tile_;
  bool clustered_ = false, has_kept_ = false;
  int64_t group_index_, start_;
  int step_ = 0, reductions_;
  Vector x_[kStripes], grad_[kStripes];
  float kept_[kStripes][kWidth] = {}, weights_[kStripes][kWidth];
  Stack stacks_[2];
};

}  // namespace redux::cuda
