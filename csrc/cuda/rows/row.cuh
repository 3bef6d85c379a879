// The Row class for rows that consist of whole, aligned 16-byte vectors, and fit in registers.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as a few passes over
// a row. A Row class holds the data between those passes, and formulas.h says what its public
// methods do.
//
// `blockDim` is (threads per row, rows). Each warp of a row holds one contiguous tile of it, and a
// short row needs only some lanes of one warp. A tile is read in stripes. A stripe is what the
// lanes read with one coalesced load:
//
//   row      |              tile of warp 0               |  tile of warp 1  | ...
//   tile     |  stripe 0  |  stripe 1  | ...             |
//   stripe   | lane 0 | lane 1 | ...   | lane 31 |          one vector for each lane
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum. A row here has at most two chunks, so its sum is a single
// tree, of which vectors, stripes and tiles are all subtrees.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {

// Lets `reduce_columns` add four columns at a time.
struct SumOfFour {
  using Acc = float4;
  static REDUX_DEVICE Acc identity() { return {0, 0, 0, 0}; }
  static REDUX_DEVICE Acc combine(Acc a, Acc b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  }
};

template <class Passes, class In, class Out>
class Row : public RowBase<Passes, In> {
  using Base = RowBase<Passes, In>;
  using Base::buffers_, Base::in_range_, Base::is_leader_, Base::row_index_, Base::rows_;

  static constexpr int kWidth = kPerVector<In>, kParameterGrads = Passes::kParameterGrads;
  // The most vectors that a thread holds, which is as many as fit its registers. A formula with
  // `exp` is limited by its instructions, so each thread's fixed overhead matters. If it caches no
  // floats, it therefore takes twice as many 16-bit elements. `_max_stripes` in
  // _operators/rows/cuda/row.py must agree with this.
  static constexpr int kStripes = kParameterGrads                            ? 4
                                  : Passes::kReadsGrad                       ? 16 / kWidth
                                  : Passes::kTakesMax && !Passes::kCachesExp ? 8
                                                                             : 32 / kWidth;
  static constexpr int kMaxWarps = kMaxRowThreads / kWarp;

 public:
  using Params = RowParams;
  // Two blocks would limit a thread to 64 registers, which are too few for a norm's backward pass.
  static constexpr int kBlocksPerMultiprocessor = kParameterGrads ? 1 : 2;

  REDUX_DEVICE explicit Row(const RowArgs<Params>& args)
      : Base(args.rows, args.buffers), args_(args) {
    const int lane = threadIdx.x % kWarp;
    const int tile_start = (threadIdx.x - lane) * int(args.stripes) * kWidth;
    lanes_ = smaller(int(blockDim.x), kWarp);
    first_column_ = tile_start + lane * kWidth;
    tile_end_ = smaller(int(rows_.length), tile_start + lanes_ * int(args.stripes) * kWidth);
    is_leader_ = threadIdx.x == 0;
    begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
    begin_row();
    // A norm's backward pass takes several rows in turn, so it keeps the weight in registers.
#pragma unroll
    for (int stripe = 0; kParameterGrads && stripe < kStripes; ++stripe) {
      if (has(stripe)) this->weight().load(weights_[stripe], column(stripe));
    }
  }

  // Moves on to this thread's next row, and returns whether it has one.
  REDUX_DEVICE bool next() {
    if (++step_ < steps()) {
      begin_row();
      return true;
    }
    if (kParameterGrads && buffers_.parameter_grads && blockDim.y > 1) write_block_subtree();
    return false;
  }

  REDUX_DEVICE float max() {
    Vector maxima = x_[0];
#pragma unroll
    for (int stripe = 1; stripe < kStripes; ++stripe)
      maxima = elementwise_max<In>(maxima, x_[stripe]);
    const float thread_max = max_of_vector<In>(maxima);
    return across_warps<Max>(lanes_ == kWarp ? butterfly<Max>(thread_max)
                                             : warp_reduce<Max>(thread_max, lanes_));
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    float totals[kStripes] = {};
    for_each_stripe(f,
                    [&](int stripe, auto& values) { totals[stripe] = combine_tree<Sum>(values); });
    if (lanes_ == kWarp) return across_warps<Sum>(warp_reduce_striped<Sum>(totals, threadIdx.x));
    warp_reduce<Sum>(totals, lanes_);
    return 0.0f + combine_tree<Sum>(totals);
  }

  // The cached values take the place of `x`.
  template <class F>
  REDUX_DEVICE auto cache(F f) {
    for_each_stripe(f, [&](int stripe, auto& values) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) cached_[stripe][i] = values[i];
    });
    has_cached_ = true;
    return [](const rows::Element& element) { return element.x; };
  }

  template <class F>
  REDUX_DEVICE void write(F f) const {
    if (!in_range_) return;
    Out* const out = static_cast<Out*>(buffers_.out) + row_index_ * rows_.length + first_column_;
    for_each_stripe(f, [&](int stripe, auto& values) {
      store_words(out + stripe * lanes_ * kWidth, rounded<Out, kWidth>(values));
    });
  }

  // Sums the terms of a parameter's gradient over the rows that this thread takes in turn, as a
  // binary tree. Finished subtrees wait in a stack in shared memory, of the shape (level,
  // threadIdx.y, parameter, column). Bit k of `step_` says that level k holds the sum of 2^k
  // earlier rows. So step 3 (0b011) adds levels 0 and 1 to its own terms, and stores the sum in
  // level 2. The last step instead leaves its total in level 0, or writes it out at once if the
  // block has no other rows to add. The number of steps must be a power of two.
  template <class F>
  REDUX_DEVICE void add_parameter_grad(int which, F f) const {
    if (!buffers_.parameter_grads) return;
    const int length = rows_.length, row_floats = kParameterGrads * length;
    const int level_floats = blockDim.y * row_floats;
    float* const bottom = shared_memory<float>() + threadIdx.y * row_floats + which * length;
    const bool is_last_step = step_ + 1 == steps();
    for_each_stripe(f, [&](int stripe, auto& values) {
      // A vector of 16-bit elements makes two float4s. Those are stored half a row apart, so that
      // neighbouring lanes use neighbouring banks. For example, a row of 16 columns is stored in
      // the order 0-3, 8-11, 4-7, 12-15.
      const int offset = column(stripe) / (kWidth / 4);
      const auto four_at = [&](float* level, int i) {
        return reinterpret_cast<float4*>(level + offset + i / 4 * (length / 2));
      };
      if (!in_range_) {
        asm volatile("");  // Keeps this rare case a branch, in place of a select for each value.
#pragma unroll
        for (float& value : values) value = 0;
      }
      float* level = bottom;
#pragma unroll 1
      for (int full_levels = step_; full_levels & 1; full_levels >>= 1, level += level_floats) {
#pragma unroll
        for (int i = 0; i < kWidth; i += 4) {
          const float4 earlier = *four_at(level, i);
          values[i] += earlier.x, values[i + 1] += earlier.y;
          values[i + 2] += earlier.z, values[i + 3] += earlier.w;
        }
      }
      if (is_last_step && blockDim.y == 1) {
        store_words(block_subtree() + which * length + column(stripe),
                    rounded<float, kWidth>(values));
        return;
      }
#pragma unroll
      for (int i = 0; i < kWidth; i += 4)
        *four_at(is_last_step ? bottom : level, i) = {values[i], values[i + 1], values[i + 2],
                                                      values[i + 3]};
    });
  }

 private:
  // Returns how many rows this thread takes in turn.
  REDUX_DEVICE int steps() const { return kParameterGrads ? int(args_.steps) : 1; }

  // Returns the first column of this thread's vector in a stripe.
  REDUX_DEVICE int column(int stripe) const { return first_column_ + stripe * lanes_ * kWidth; }
  // Returns whether this thread's vector in a stripe lies within the row and its warp's tile.
  REDUX_DEVICE bool has(int stripe) const { return column(stripe) < tile_end_; }

  // Returns where this block's sum of the parameters' gradients goes.
  REDUX_DEVICE float* block_subtree() const {
    return buffers_.parameter_grads + int64_t(blockIdx.x) * 4 * args_.parameter_grad_vectors.value;
  }

  // Loads the row of this step. A thread whose row is past the end loads the last row instead.
  REDUX_DEVICE void begin_row() {
    const int64_t row = (int64_t(blockIdx.x) * blockDim.y + threadIdx.y) * steps() + step_;
    in_range_ = row < rows_.count;
    row_index_ = in_range_ ? row : rows_.count - 1;
    reductions_made_ = 0, has_cached_ = false;
    load(x_, buffers_.input, rows_.input_stride);
    if constexpr (Passes::kReadsGrad) load(grad_, buffers_.grad, rows_.grad_stride);
  }

  // Loads this thread's vectors of one tensor, and prefetches a later row of it.
  REDUX_DEVICE void load(Vector (&vectors)[kStripes], const void* tensor, int64_t stride) const {
    const In* const row = static_cast<const In*>(tensor) + row_index_ * stride;
    const char* address = reinterpret_cast<const char*>(row + first_column_);
    keep_in_register(
        address);  // Keeps the address in a register, so that it is computed only once.
    if (lanes_ == kWarp && has(kStripes - 1)) {  // The usual case, whose offsets are constants.
#pragma unroll
      for (int stripe = 0; stripe < kStripes; ++stripe)
        vectors[stripe] = load_aligned(address + stripe * kWarp * kVectorBytes);
    } else {
#pragma unroll
      for (int stripe = 0; stripe < kStripes; ++stripe) {
        vectors[stripe] = repeated(In(Base::kPadding));
        if (has(stripe)) vectors[stripe] = load_aligned(address + stripe * lanes_ * kVectorBytes);
      }
    }
    const int ahead = step_ + 1 < steps() ? 1 : int(args_.prefetch_rows);
    if (is_leader_ && ahead && row_index_ + ahead < rows_.count)
      prefetch_range(row + ahead * stride, int(rows_.length) * sizeof(In));
  }

  // Calls `visit(stripe, values)` with the values of `f` for each of this thread's vectors.
  template <class F, class Visit>
  REDUX_DEVICE void for_each_stripe(F f, Visit visit) const {
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      if (!has(stripe)) continue;
      float values[kWidth], weights[kWidth], biases[kWidth];
      if constexpr (!kParameterGrads) this->weight().load(weights, column(stripe));
      this->bias().load(biases, column(stripe));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float x = has_cached_ ? cached_[stripe][i] : widened<In>(x_[stripe], i);
        const float grad = Passes::kReadsGrad ? widened<In>(grad_[stripe], i) : 0;
        const float weight = kParameterGrads ? weights_[stripe][i] : weights[i];
        values[i] = f(rows::Element{x, grad, weight, biases[i], column(stripe), i});
      }
      visit(stripe, values);
    }
  }

  // Combines the totals of a row's warps, and returns the result to all their threads.
  template <class Combiner>
  REDUX_DEVICE float across_warps(float total) {
    // Each reduction has its own array, so no barrier is needed between one's reads and the next
    // one's writes. Only a norm's backward pass reuses an array, for its next row. That is safe
    // because it makes at least two reductions, so another reduction's barrier lies in between.
    __shared__ float warp_totals[Passes::kMaxReductions][kMaxWarps];
    const int reduction = reductions_made_++, warps = blockDim.x / kWarp;
    if (warps > 1)
      total = block_tree<Combiner, kMaxWarps>(total, warp_totals[reduction] + threadIdx.y * warps);
    return Combiner::combine(Combiner::identity(), total);
  }

  // Sums level 0 of `add_parameter_grad`'s stack over threadIdx.y. It writes the totals to global
  // memory, and puts their columns back in their natural order.
  REDUX_DEVICE void write_block_subtree() const {
    float* const totals = shared_memory<float>();
    reduce_columns<SumOfFour>(shared_memory<float4>(), blockDim.y, args_.parameter_grad_vectors);
    const int length = rows_.length, threads = blockDim.x * blockDim.y;
#pragma unroll 1
    for (int index = 4 * (threadIdx.y * blockDim.x + threadIdx.x); index < kParameterGrads * length;
         index += 4 * threads) {
      const int parameter_start = index < length ? 0 : length, in_row = index - parameter_start;
      const int offset = in_row / kWidth * 4 + in_row % kWidth / 4 * (length / 2);
      store_aligned(block_subtree() + index,
                    load_aligned(reinterpret_cast<char*>(totals + parameter_start + offset)));
    }
  }

  const Params& args_;
  int lanes_;  // How many lanes of this warp share the row.
  int first_column_, tile_end_;
  int step_ = 0, reductions_made_;
  bool has_cached_;
  Vector x_[kStripes], grad_[kStripes];
  float cached_[kStripes][kWidth] = {}, weights_[kStripes][kWidth];
};

}  // namespace redux::cuda
