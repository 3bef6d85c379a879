// A long row at any alignment, held in the shared memory of a block or a cluster. Threads loop over
// it, so what a reduction costs is spread over far more elements than registers could hold. A row
// too long even for that is staged again for each pass, a piece at a time.
#pragma once

#include "cuda/collectives/cluster.cuh"
#include "cuda/memory/staging.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {

template <class Program, class In, class Out>
class LongRow : public RowScalars<Program, In> {
  using Scalars = RowScalars<Program, In>;
  using Scalars::at_, Scalars::index_, Scalars::leads_, Scalars::p_, Scalars::present_;

  static constexpr int kSize = sizeof(In), kWidth = kPerVector<In>;
  // In a sum, a warp takes a tile at a time, and each lane a run of it.
  static constexpr int kRun = 32, kTile = kRun * kWarp, kRunVectors = kRun / kWidth;

 public:
  using Params = LongRowParams;
  static constexpr int kBlocksPerMultiprocessor = 2;

  REDUX_DEVICE explicit LongRow(const RowArgs<Params>& args)
      : Scalars(args.rows, args.at),
        piece_(args.piece),
        rows_ahead_(args.rows_ahead),
        cluster_(args.config.cluster_blocks) {
    index_ = cluster_.index(), present_ = true, leads_ = cluster_.rank + threadIdx.x == 0;
    streamed_ = piece_ * cluster_.blocks < p_.length;
    begin_launch(args);
    if (this->needs_target()) target_ = at_.target[index_];  // It would queue behind the row.
    if (!streamed_) begin_staging(cluster_.rank * piece_);
    if (cluster_.blocks == 1) return;
    for (int i = 0; i < Program::kMostReductions; ++i) {
      reduction(i).open(Program::kTakesMax && i == 0 ? cluster_.blocks * warps()
                                                     : tiles(p_.length));
    }
    cluster_.announce_start();
  }

  REDUX_DEVICE bool next() const { return false; }

  REDUX_DEVICE int64_t target() const { return this->needs_target() ? this->checked(target_) : -1; }

  REDUX_DEVICE float max() {
    Vector top = repeated(In(-INFINITY));
    for_each_piece([&] {
      // In aligned vectors, since there is no order. A misaligned piece reaches into one more.
      const int bytes = tiles(count_) * kTile * kSize, step = kWarp * kVectorBytes;
      const auto take = [&](int at) { top = greater<In>(top, load_aligned(shared_ + at)); };
      if (x_ > 0) take(bytes);
#pragma unroll 1
      for (int at = (threadIdx.x / kWarp * kTile + threadIdx.x % kWarp * kWidth) * kSize;
           at < bytes; at += warps() * kTile * kSize) {
#pragma unroll
        for (int v = 0; v < kRunVectors; ++v) take(at + v * step);
      }
    });
    const ClusterReduce reduce = reduction(reductions_++);
    reduce.add(cluster_.rank * warps() + threadIdx.x / kWarp, butterfly<Max>(greatest<In>(top)));
    return reduce.total<Max, kChunk / kTile>(-INFINITY, cluster_.blocks * warps());
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    const ClusterReduce reduce = reduction(reductions_++);
    const int lane = threadIdx.x % kWarp, first_tile = cluster_.rank * (piece_ / kTile);
    // Lanes start at different vectors of their runs, to use different banks. Addition commutes, so
    // the tree is the same under an XOR.
    const int own = lane * kRun + lane / (8 / kRunVectors) % kRunVectors * kWidth;
    float total = 0;
    for_each_piece([&] {
      with_shift(0, [&](auto shifted) {
#pragma unroll 1
        for (int tile = threadIdx.x / kWarp; tile < tiles(count_); tile += warps()) {
          float totals[kRunVectors];
#pragma unroll
          for (int v = 0; v < kRunVectors; ++v) {
            const int at = tile * kTile + (own ^ v * kWidth);
            float values[kWidth];
            evaluate<shifted>(values, f, 0, at, count_ - at >= kWidth);
            if (!Program::kTakesMax && count_ - at < kWidth) {
#pragma unroll
              for (int i = 0; i < kWidth; ++i) values[i] = at + i < count_ ? values[i] : 0;
            }
            totals[v] = combine_tree<Sum>(values);
          }
          reduce.add(first_tile + tile, butterfly<Sum>(combine_tree<Sum>(totals)));
        }
      });
      total = reduce.total<Sum, kChunk / kTile>(total, tiles(streamed_ ? count_ : p_.length));
    });
    return total;
  }

  // Computing it again takes less time than floats would lose by crowding shared memory.
  template <class F>
  REDUX_DEVICE F keep(F f) const {
    return f;
  }

  template <class F>
  REDUX_DEVICE void write(F f) {
    write_to(static_cast<Out*>(at_.out) + index_ * p_.length, f);
  }

  template <class F>
  REDUX_DEVICE void add_to(int which, F f) {
    if (!at_.parameter_grads) return;
    write_to(at_.parameter_grads + (index_ * Program::kParameterGrads + which) * p_.length, f);
  }

 private:
  static REDUX_DEVICE int warps() { return blockDim.x / kWarp; }
  static REDUX_DEVICE int tiles(uint32_t elements) { return (elements + kTile - 1) / kTile; }

  REDUX_DEVICE ClusterReduce reduction(int which) const {
    __shared__ ClusterReduce::Memory memory[Program::kMostReductions];
    // A row's one result is the first block's to write, so the others may leave.
    const bool is_last = !Program::kWritesRow && which == Program::kMostReductions - 1;
    return {memory[which], cluster_, is_last ? 1 : cluster_.blocks};
  }

  // Returns where the piece starts in shared memory.
  REDUX_DEVICE int stage_piece(const void* tensor, int64_t stride, int offset) const {
    const char* const base = static_cast<const char*>(tensor);
    const char* const address = base + (index_ * stride + start_) * kSize;
    stage_many({base, ((p_.count - 1) * stride + p_.length) * kSize}, address, count_ * kSize,
               shared_ + offset);
    if (threadIdx.x == 0 && rows_ahead_ && index_ + rows_ahead_ < p_.count &&
        count_ >= 2 * kWidth) {
      const char* const later = aligned_down(address + rows_ahead_ * stride * kSize) + kVectorBytes;
      prefetch_range(later, (count_ / kWidth - 1) * kVectorBytes);
    }
    return offset + misalignment(address);
  }

  REDUX_DEVICE void begin_staging(int64_t start) {
    start_ = start, count_ = smaller<int64_t>(p_.length - start, piece_), staged_ = false;
    x_ = stage_piece(at_.input, p_.input_stride, 0);
    if constexpr (Program::kReadsGrad)
      grad_ = stage_piece(at_.grad, p_.grad_stride, piece_ * kSize + 2 * kVectorBytes);
  }

  REDUX_DEVICE void end_staging() {
    await_staging();
    cluster_.await_starts();
    staged_ = true;
    if (!Program::kTakesMax || (x_ == 0 && count_ % kTile == 0)) return;
    In* const staged = reinterpret_cast<In*>(shared_);
    const int head = x_ / kSize;
    if (int(threadIdx.x) < head) staged[threadIdx.x] = Scalars::kPadding;
#pragma unroll 1
    for (int at = count_ + threadIdx.x; at < tiles(count_) * kTile + kWidth; at += blockDim.x)
      staged[head + at] = Scalars::kPadding;
    __syncthreads();
  }

  template <class Visit>
  REDUX_DEVICE void for_each_piece(Visit visit) {
    int64_t start = 0;
#pragma unroll 1
    do {
      if (streamed_) __syncthreads(), begin_staging(start);
      if (!staged_) end_staging();
      visit();
    } while (streamed_ && (start += piece_) < p_.length);
  }

  // Tells `visit` whether the vectors from element `first` on are misaligned in shared memory.
  template <class Visit>
  REDUX_DEVICE void with_shift(int first, Visit visit) const {
    const int places = (x_ + first * kSize) | (Program::kReadsGrad ? grad_ + first * kSize : 0);
    places % kVectorBytes ? visit(std::true_type{}) : visit(std::false_type{});
  }

  template <bool kShifted>
  REDUX_DEVICE Vector read(int piece, int at) const {
    if constexpr (!kShifted) return load_aligned(shared_ + (piece + at * kSize));
    Words<8> words{};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const uint2 pair = reinterpret_cast<uint2*>(shared_ + ((piece & -8) + at * kSize))[i];
      words.word[2 * i] = pair.x, words.word[2 * i + 1] = pair.y;
    }
    return shifted<In>(words, piece & 7);
  }

  // For a vector's worth of elements from `first + at`, where `at` is whole vectors. `whole` says
  // that they are one of the parameters' vectors too.
  template <bool kShifted, class F>
  REDUX_DEVICE void evaluate(float (&values)[kWidth], F f, int first, int at, bool whole) const {
    const Vector x = read<kShifted>(x_ + first * kSize, at);
    const Vector grad = Program::kReadsGrad ? read<kShifted>(grad_ + first * kSize, at) : x;
    at += first;
    float weights[kWidth], biases[kWidth];
    if (whole) {
      this->weight().load(weights, start_ + at), this->bias().load(biases, start_ + at);
    } else {
      this->weight().gather(weights, start_ + at, count_ - at);
      this->bias().gather(biases, start_ + at, count_ - at);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = f(rows::Element{widened<In>(x, i), widened<In>(grad, i), weights[i], biases[i],
                                  start_ + at, i});
    }
  }

  // In the result's own vectors, since nothing here has an order.
  template <class T, class F>
  REDUX_DEVICE void write_to(T* row, F f) {
    for_each_piece([&] {
      T* const out = row + start_;
      const int skew = misalignment(reinterpret_cast<char*>(out)) / sizeof(T);
      const int head = min(count_, -skew & (kPerVector<T> - 1));
      const int tail = count_ - ((count_ - head) & (kWidth - 1));
      with_shift(head, [&](auto shifted) {
#pragma unroll(Program::kNorm ? 1 : 2)
        for (int at = threadIdx.x * kWidth; at < tail - head; at += blockDim.x * kWidth) {
          float values[kWidth];
          evaluate<shifted>(values, f, head, at, head % kWidth == 0);
          store_words(out + head + at, rounded<T, kWidth>(values));
        }
      });
      const int edge = threadIdx.x + (int(threadIdx.x) < head ? 0 : tail - head);
      if (edge >= count_) return;
      const auto staged = [&](int piece) {
        return float(*reinterpret_cast<In*>(shared_ + piece + edge * kSize));
      };
      const int64_t column = start_ + edge;
      out[edge] = f(rows::Element{staged(x_), Program::kReadsGrad ? staged(grad_) : 0,
                                  this->weight()[column], this->bias()[column], column, 0});
    });
  }

  char* const shared_ = pinned_shared_memory();
  const int piece_, rows_ahead_;
  const Cluster cluster_;
  int64_t target_;
  int64_t start_;  // Of the piece in the row,
  int count_;      // and its elements.
  int x_, grad_;   // Where its first element lies in shared memory, in bytes.
  int reductions_ = 0;
  bool streamed_, staged_;
};

}  // namespace redux::cuda
