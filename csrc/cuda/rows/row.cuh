// A row of whole, aligned vectors, held in registers. It has at most two chunks, so its order is
// one tree. A group of lanes holds a tile of it in stripes: each lane has one vector of each
// stripe.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {

struct SumOfFour {
  using Acc = float4;
  static REDUX_DEVICE Acc identity() { return {0, 0, 0, 0}; }
  static REDUX_DEVICE Acc combine(Acc a, Acc b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  }
};

template <class Program, class In, class Out>
class Row : public RowScalars<Program, In> {
  using Scalars = RowScalars<Program, In>;
  using Scalars::at_, Scalars::index_, Scalars::leads_, Scalars::p_, Scalars::present_;

  static constexpr int kWidth = kPerVector<In>, kParameterGrads = Program::kParameterGrads;
  // What fits the registers. `exp` leaves few instructions for a thread's own overhead, so a
  // formula that keeps no floats takes twice as many 16-bit elements.
  static constexpr int kStripes = kParameterGrads                          ? 4
                                  : Program::kReadsGrad                    ? 16 / kWidth
                                  : Program::kTakesMax && !Program::kKeeps ? 8
                                                                           : 32 / kWidth;
  static constexpr int kMostWarps = kMaxRowThreads / kWarp;

 public:
  using Params = RowParams;
  // Two leave a thread 64 registers, which a norm's backward would overflow.
  static constexpr int kBlocksPerMultiprocessor = kParameterGrads ? 1 : 2;

  REDUX_DEVICE explicit Row(const RowArgs<Params>& args)
      : Scalars(args.rows, args.at), args_(args) {
    const int lane = threadIdx.x % kWarp, start = (threadIdx.x - lane) * int(args.stripes) * kWidth;
    lanes_ = smaller(int(blockDim.x), kWarp), first_ = start + lane * kWidth;
    end_ = smaller(int(p_.length), start + lanes_ * int(args.stripes) * kWidth);
    leads_ = threadIdx.x == 0;
    begin_launch(args);
    begin_row();
#pragma unroll
    for (int s = 0; kParameterGrads && s < kStripes; ++s) {
      if (has(s)) this->weight().load(weights_[s], column(s));
    }
  }

  // Moves on to this thread's next row, if it has one.
  REDUX_DEVICE bool next() {
    if (++step_ < steps()) return begin_row(), true;
    if (kParameterGrads && at_.parameter_grads && blockDim.y > 1) write_terms_of_block();
    return false;
  }

  REDUX_DEVICE float max() {
    Vector top = x_[0];
#pragma unroll
    for (int s = 1; s < kStripes; ++s) top = greater<In>(top, x_[s]);
    const float own = greatest<In>(top);
    return across_warps<Max>(lanes_ == kWarp ? butterfly<Max>(own) : warp_reduce<Max>(own, lanes_));
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    float totals[kStripes] = {};
    for_each_stripe(f, [&](int s, auto& values) { totals[s] = combine_tree<Sum>(values); });
    if (lanes_ == kWarp) return across_warps<Sum>(warp_reduce_striped<Sum>(totals, threadIdx.x));
    warp_reduce<Sum>(totals, lanes_);
    return 0.0f + combine_tree<Sum>(totals);
  }

  template <class F>
  REDUX_DEVICE auto keep(F f) {
    for_each_stripe(f, [&](int s, auto& values) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) kept_[s][i] = values[i];
    });
    has_kept_ = true;
    return [](const rows::Element& e) { return e.x; };
  }

  template <class F>
  REDUX_DEVICE void write(F f) const {
    if (!present_) return;
    Out* const out = static_cast<Out*>(at_.out) + index_ * p_.length + first_;
    for_each_stripe(f, [&](int s, auto& values) {
      store_words(out + s * lanes_ * kWidth, rounded<Out, kWidth>(values));
    });
  }

  // Shared memory is (level, row of the block, term). Bit k of `step_` says that level k holds the
  // subtree of some earlier rows. The last step leaves the total in level 0.
  template <class F>
  REDUX_DEVICE void add_to(int which, F f) const {
    if (!at_.parameter_grads) return;
    const int length = p_.length, terms = kParameterGrads * length, level = blockDim.y * terms;
    float* const bottom = shared_memory<float>() + threadIdx.y * terms + which * length;
    const bool is_last = step_ + 1 == steps();
    for_each_stripe(f, [&](int s, auto& values) {
      // The halves of a vector lie apart, so that neighbouring lanes use neighbouring banks.
      const int place = column(s) / (kWidth / 4);
      const auto half = [&](float* base, int i) {
        return reinterpret_cast<float4*>(base + place + i / 4 * (length / 2));
      };
      if (!present_) {
        asm volatile("");  // Keeps this rare case a branch, in place of a select for each value.
#pragma unroll
        for (float& value : values) value = 0;
      }
      float* base = bottom;
#pragma unroll 1
      for (int held = step_; held & 1; held >>= 1, base += level) {
#pragma unroll
        for (int i = 0; i < kWidth; i += 4) {
          const float4 earlier = *half(base, i);
          values[i] += earlier.x, values[i + 1] += earlier.y;
          values[i + 2] += earlier.z, values[i + 3] += earlier.w;
        }
      }
      if (is_last && blockDim.y == 1) {
        store_words(subtree() + which * length + column(s), rounded<float, kWidth>(values));
        return;
      }
#pragma unroll
      for (int i = 0; i < kWidth; i += 4)
        *half(is_last ? bottom : base, i) = {values[i], values[i + 1], values[i + 2],
                                             values[i + 3]};
    });
  }

 private:
  REDUX_DEVICE int steps() const { return kParameterGrads ? int(args_.steps) : 1; }
  REDUX_DEVICE int column(int stripe) const { return first_ + stripe * lanes_ * kWidth; }
  REDUX_DEVICE bool has(int stripe) const { return column(stripe) < end_; }
  REDUX_DEVICE float* subtree() const {
    return at_.parameter_grads + int64_t(blockIdx.x) * 4 * args_.term_vectors.value;
  }

  REDUX_DEVICE void begin_row() {
    const int64_t wanted = (int64_t(blockIdx.x) * blockDim.y + threadIdx.y) * steps() + step_;
    present_ = wanted < p_.count, index_ = present_ ? wanted : p_.count - 1;
    reductions_ = 0, has_kept_ = false;
    load(x_, at_.input, p_.input_stride);
    if constexpr (Program::kReadsGrad) load(grad_, at_.grad, p_.grad_stride);
  }

  REDUX_DEVICE void load(Vector (&vectors)[kStripes], const void* base, int64_t stride) const {
    const In* const row = static_cast<const In*>(base) + index_ * stride;
    const char* address = reinterpret_cast<const char*>(row + first_);
    pin(address);
    if (lanes_ == kWarp && has(kStripes - 1)) {  // The usual case, whose offsets are constants.
#pragma unroll
      for (int s = 0; s < kStripes; ++s)
        vectors[s] = load_aligned(address + s * kWarp * kVectorBytes);
    } else {
#pragma unroll
      for (int s = 0; s < kStripes; ++s) {
        vectors[s] = repeated(In(Scalars::kPadding));
        if (has(s)) vectors[s] = load_aligned(address + s * lanes_ * kVectorBytes);
      }
    }
    const int ahead = step_ + 1 < steps() ? 1 : int(args_.rows_ahead);
    if (leads_ && ahead && index_ + ahead < p_.count)
      prefetch_range(row + ahead * stride, int(p_.length) * sizeof(In));
  }

  // Calls `visit(stripe, values)` for each of this thread's vectors that is in the row.
  template <class F, class Visit>
  REDUX_DEVICE void for_each_stripe(F f, Visit visit) const {
#pragma unroll
    for (int s = 0; s < kStripes; ++s) {
      if (!has(s)) continue;
      float values[kWidth], weights[kWidth], biases[kWidth];
      if constexpr (!kParameterGrads) this->weight().load(weights, column(s));
      this->bias().load(biases, column(s));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float x = has_kept_ ? kept_[s][i] : widened<In>(x_[s], i);
        const float grad = Program::kReadsGrad ? widened<In>(grad_[s], i) : 0;
        const float weight = kParameterGrads ? weights_[s][i] : weights[i];
        values[i] = f(rows::Element{x, grad, weight, biases[i], column(s), i});
      }
      visit(s, values);
    }
  }

  template <class Combiner>
  REDUX_DEVICE float across_warps(float subtree) {
    // Each reduction has its own, so that none waits for the one before to be read. The next row
    // finds it free, since a norm's backward has at least two.
    __shared__ float subtrees[Program::kMostReductions][kMostWarps];
    const int reduction = reductions_++, warps = blockDim.x / kWarp;
    if (warps > 1)
      subtree =
          block_tree<Combiner, kMostWarps>(subtree, subtrees[reduction] + threadIdx.y * warps);
    return Combiner::combine(Combiner::identity(), subtree);
  }

  REDUX_DEVICE void write_terms_of_block() const {
    float* const totals = shared_memory<float>();
    reduce_columns<SumOfFour>(shared_memory<float4>(), blockDim.y, args_.term_vectors);
    const int length = p_.length, threads = blockDim.x * blockDim.y;
#pragma unroll 1
    for (int at = 4 * (threadIdx.y * blockDim.x + threadIdx.x); at < kParameterGrads * length;
         at += 4 * threads) {
      const int first = at < length ? 0 : length, in_row = at - first;
      const int place = in_row / kWidth * 4 + in_row % kWidth / 4 * (length / 2);
      store_aligned(subtree() + at, load_aligned(reinterpret_cast<char*>(totals + first + place)));
    }
  }

  const Params& args_;
  int lanes_, first_, end_;  // This thread's first column, and the end of its warp's tile.
  int step_ = 0, reductions_;
  bool has_kept_;
  Vector x_[kStripes], grad_[kStripes];
  float kept_[kStripes][kWidth] = {}, weights_[kStripes][kWidth];
};

}  // namespace redux::cuda
