// Many columns of an (outer, length, inner) tensor, held in shared memory. Short rows that are not
// whole vectors are the case of an inner of 1. Vectors move the data, and threads read it back by
// elements, a run of a column each. Long columns are shared by a cluster; past that, they are
// staged again for each pass.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/collectives/cluster.cuh"
#include "cuda/memory/staging.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {

constexpr int kMostSubtrees = 16;  // A block's pieces, or a cluster's blocks.

// Adds to `total` the subtrees that lie `stride` apart. `per_chunk` of them make a chunk.
template <class Combiner>
__device__ __noinline__ float add_subtrees(float total, int offset, int count, int stride,
                                           int per_chunk) {
  const float* const subtrees = reinterpret_cast<float*>(shared_memory<char>() + offset);
  float values[kMostSubtrees];
#pragma unroll
  for (int i = 0; i < kMostSubtrees; ++i)
    values[i] = i < count ? subtrees[i * stride] : Combiner::identity();
#pragma unroll
  for (int gap = 1; gap < kMostSubtrees; gap *= 2) {
#pragma unroll
    for (int i = 0; i < kMostSubtrees && gap < per_chunk; i += 2 * gap) {
      values[i] = Combiner::combine(values[i], values[i + gap]);
      values[i + gap] = Combiner::identity();
    }
  }
#pragma unroll
  for (const float value : values) total = Combiner::combine(total, value);
  return total;
}

// Each pass may stage, so this is kept out of line.
static __device__ __noinline__ void stage_ranges(Bounds tensor, const char* address, Ranges ranges,
                                                 SmallDivisor threads_per_range, int offset) {
  char* const staged = shared_memory<char>() + offset;
  if (ranges.stride == ranges.bytes)
    return stage(tensor, address, ranges.count * ranges.bytes, staged);
  stage(tensor, address, ranges, threads_per_range, staged);
}

template <class Program, class In, class Out>
class Strip : public RowScalars<Program, In> {
  using Scalars = RowScalars<Program, In>;
  using Scalars::at_, Scalars::index_, Scalars::leads_, Scalars::p_, Scalars::present_;

  static constexpr int kSize = sizeof(In), kBatch = 8, kRun = 4 * kBatch;
  static constexpr int kParameterGrads = Program::kParameterGrads;

  // In bytes of shared memory.
  struct Staged {
    int first;  // The thread's column.
    int step;   // From line to line.
  };

 public:
  using Params = StripParams;
  static constexpr int kBlocksPerMultiprocessor = 2;

  REDUX_DEVICE explicit Strip(const RowArgs<Params>& args)
      : Scalars(args.rows, args.at),
        args_(args),
        cluster_(Program::kNorm ? 1 : args.config.cluster_blocks) {
    const auto [outer, strip] = divide(int64_t(cluster_.index()), args.strips);
    first_outer_ = outer * args.outers, first_column_ = strip * args.across.value;
    outers_ = smaller(args.outers, args.all_outers - first_outer_);
    columns_ = smaller(args.across.value, p_.inner - first_column_);
    begin_launch(args);
    if (!is_streamed()) begin_staging(cluster_.rank * args.piece);
    if constexpr (Program::kNorm) stage_parameters();
    locate();
    if (cluster_.blocks > 1) sync_cluster();
  }

  REDUX_DEVICE bool next() {
    if (++step_ < int(args_.steps)) return locate(), true;
    if (kParameterGrads && at_.parameter_grads) {
      float* const terms = floats(args_.memory.terms);
      reduce_columns<Sum>(terms, outers_, args_.terms);
#pragma unroll 1
      for (int at = threadIdx.x; at < int(args_.terms.value); at += blockDim.x)
        at_.parameter_grads[blockIdx.x * args_.terms.value + at] = terms[at];
    }
    return false;
  }

  REDUX_DEVICE float at_column(int64_t line) const {
    const int64_t first = (first_outer_ + outer_) * outer_stride(p_.input_stride) + first_column_;
    return static_cast<const In*>(at_.input)[first + line * p_.inner + column_];
  }

  REDUX_DEVICE float max() {
    return reduce<Max>([](const rows::Element& e) { return e.x; });
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    return reduce<Sum>(f);
  }

  template <class F>
  REDUX_DEVICE F keep(F f) const {
    return f;
  }

  // Whole outers go through shared memory, where a warp's elements would lie far apart.
  template <class F>
  REDUX_DEVICE void write(F f) {
    for_each_piece([&] {
      Out* const out = static_cast<Out*>(at_.out) + (first_outer_ * p_.length + start_) * p_.inner +
                       first_column_;
      Out* const staged = reinterpret_cast<Out*>(shared_memory<char>() + int(args_.memory.out) +
                                                 misalignment(reinterpret_cast<char*>(out)));
      const int each = lines_ * int(args_.across.value);
      store((is_strip() ? out : staged + outer_ * each) + column_, p_.inner, f);
      if (!is_strip() && step_ + 1 == int(args_.steps)) unstage(out, staged, outers_ * each);
    });
  }

  template <class F>
  REDUX_DEVICE void add_to(int which, F f) const {
    if (!at_.parameter_grads) return;
    store(floats(args_.memory.terms) + (outer_ * kParameterGrads + which) * lines_, 1, f);
  }

 private:
  static REDUX_DEVICE float* floats(int offset) {
    return reinterpret_cast<float*>(shared_memory<char>() + offset);
  }

  // A norm has only short rows.
  REDUX_DEVICE bool is_strip() const { return !Program::kNorm && int(args_.strips.shift) > 0; }
  REDUX_DEVICE bool is_streamed() const { return !Program::kNorm && int(args_.visits) > 1; }

  REDUX_DEVICE int64_t outer_stride(int64_t of_rows) const {
    return p_.inner > 1 ? p_.length * p_.inner : of_rows;
  }

  // Threads go across an outer first, then down it.
  REDUX_DEVICE void locate() {
    const auto [line, column] = divide(int(step_ * blockDim.x + threadIdx.x), args_.across);
    const auto [outer, run] = divide(line, args_.down);
    present_ = outer < outers_ && column < columns_, leads_ = run + cluster_.rank == 0;
    outer_ = present_ ? outer : 0, column_ = present_ ? column : 0, first_run_ = run;
    index_ = (first_outer_ + outer_) * p_.inner + first_column_ + column_;
    // Runs start at different elements, to use different banks. Addition commutes, so the tree is
    // the same under an XOR.
    rotation_ = (outer * int(args_.rotation_per_outer) + run) & int(args_.rotation_mask);
  }

  // Returns where the first element lies in shared memory.
  REDUX_DEVICE int stage_piece(const void* tensor, int64_t of_rows, int pitch, int offset) const {
    const char* const base = static_cast<const char*>(tensor);
    const int64_t stride = outer_stride(of_rows) * kSize, line = p_.inner * kSize;
    const char* const address =
        base + first_outer_ * stride + start_ * line + first_column_ * kSize;
    const int bytes = lines_ * line;
    const Ranges ranges = is_strip() ? Ranges{lines_, columns_ * kSize, line, pitch}
                                     : Ranges{outers_, bytes, outers_ > 1 ? stride : bytes, pitch};
    if (lines_ > 0) {
      stage_ranges({base, (args_.all_outers - 1) * stride + p_.length * line}, address, ranges,
                   args_.threads_per_range, offset);
    }
    return offset + misalignment(address);
  }

  REDUX_DEVICE void begin_staging(int64_t start) {
    start_ = smaller(start, p_.length), lines_ = smaller(p_.length - start_, args_.piece);
    staged_ = false;
    const StripMemory& memory = args_.memory;
    x_ = stage_piece(at_.input, p_.input_stride, memory.input_pitch, 0);
    if constexpr (Program::kReadsGrad)
      grad_ = stage_piece(at_.grad, p_.grad_stride, memory.grad_pitch, memory.grad);
  }

  REDUX_DEVICE void stage_parameters() const {
    float* const weights = floats(args_.memory.parameters);
#pragma unroll 1
    for (int at = threadIdx.x; at < lines_; at += blockDim.x) {
      weights[at] = this->weight()[at];
      if constexpr (kHasBias) weights[lines_ + at] = this->bias()[at];
    }
  }

  // The cluster moves down the columns in rounds. `visit` runs as often in each of its blocks.
  template <class Visit>
  REDUX_DEVICE void for_each_piece(Visit visit) {
    visit_ = 0;
#pragma unroll 1
    do {
      if (is_streamed()) {
        const int pieces = args_.pieces, in_round = visit_ & (pieces - 1);
        __syncthreads();
        begin_staging(
            (int64_t(visit_ - in_round) * cluster_.blocks + cluster_.rank * pieces + in_round) *
            args_.piece);
      }
      if (!staged_) await_staging(), staged_ = true;
      visit();
    } while (is_streamed() && ++visit_ < int(args_.visits));
  }

  REDUX_DEVICE Staged column_of(int first, int pitch) const {
    return {first + outer_ * pitch + column_ * kSize, is_strip() ? pitch : int(p_.inner) * kSize};
  }

  REDUX_DEVICE int place(int i) const { return i ^ (rotation_ & (kBatch - 1)); }

  // For the batch of lines from `first`. Those past the end get the padding.
  template <class F>
  REDUX_DEVICE void evaluate(float (&values)[kBatch], F f, int first) const {
    const Staged x = column_of(x_, args_.memory.input_pitch);
    const Staged grad = Program::kReadsGrad ? column_of(grad_, args_.memory.grad_pitch) : x;
    const float* const weights = floats(args_.memory.parameters) + first;
    rows::Element elements[kBatch];
    const auto load = [&](int i) {
      const auto read = [&](Staged from) {
        const char* const line = shared_memory<char>() + (from.first + first * from.step);
        return float(*reinterpret_cast<const In*>(line + place(i) * from.step));
      };
      elements[i].x = read(x), elements[i].grad = read(grad);
      if constexpr (Program::kNorm) elements[i].weight = weights[place(i)];
      if constexpr (kHasBias) elements[i].bias = weights[lines_ + place(i)];
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      elements[i] = {Scalars::kPadding, 0, 1, 0, start_ + first, place(i)};
    if (first + kBatch <= lines_) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) load(i);
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (place(i) < lines_ - first) load(i);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = f(elements[i]);
  }

  template <class Visit>
  REDUX_DEVICE void for_each_run(Visit visit) const {
    if (!present_) return;
#pragma unroll 1
    for (int run = first_run_; run * kRun < lines_; run += int(args_.down.value)) visit(run);
  }

  REDUX_DEVICE int batch_of(int run, int line) const {
    return run * kRun + (line ^ (rotation_ & -kBatch));
  }

  template <class Combiner, class F>
  REDUX_DEVICE float reduce_run(F f, int run) const {
    float total = Combiner::identity(), pair = total;
#pragma unroll 1
    for (int line = 0; line < int(args_.run_lines); line += kBatch) {
      const int first = batch_of(run, line);
      if (line == 2 * kBatch) total = pair, pair = Combiner::identity();
      if (first >= lines_) continue;
      float values[kBatch];
      evaluate(values, f, first);
      if (!Program::kTakesMax && first + kBatch > lines_) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) values[i] = place(i) < lines_ - first ? values[i] : 0;
      }
      pair = Combiner::combine(pair, combine_tree<Combiner>(values));
    }
    return Combiner::combine(total, pair);
  }

  template <class Combiner, class F>
  REDUX_DEVICE float reduce(F f) {
    const int width = args_.width.value, slot = outer_ * int(args_.across.value) + column_;
    const int runs = (int(args_.piece) + kRun - 1) / kRun;
    float total = Combiner::identity();
    for_each_piece([&] {
      // Two take turns, so that neither is written while its total is still being read.
      float* const subtrees = floats(args_.memory.subtrees) + (reductions_++ & 1) * runs * width;
      for_each_run([&](int run) {
        const float subtree = reduce_run<Combiner>(f, run);
        runs == 1 ? total = subtree : subtrees[run * width + slot] = subtree;
      });
      if (runs == 1) return;
      reduce_columns<Combiner>(subtrees, (lines_ + kRun - 1) / kRun, args_.width);
      const float piece = lines_ > 0 ? subtrees[slot] : Combiner::identity();
      total =
          cluster_.blocks > 1 || is_streamed() ? with_piece<Combiner>(total, piece, slot) : piece;
    });
    return total;
  }

  // After a block's last piece of a round, it sends their subtree to every block of the cluster.
  template <class Combiner>
  REDUX_DEVICE float with_piece(float total, float piece, int slot) {
    const StripMemory& memory = args_.memory;
    const int width = args_.width.value, pieces = args_.pieces, in_round = visit_ & (pieces - 1);
    const bool sends = present_ && first_run_ == 0;
    if (sends) floats(memory.pieces)[in_round * width + slot] = piece;
    if (in_round + 1 < pieces) return total;
    const int inbox = memory.inbox + 4 * ((exchanges_++ & 1) * cluster_.blocks * width + slot);
    if (sends) {
      if (pieces > 1)
        piece = add_subtrees<Combiner>(Combiner::identity(), memory.pieces + 4 * slot, pieces,
                                       width, pieces);
      cluster_.store_in_all(floats(inbox) + cluster_.rank * width, piece);
    }
    cluster_.sync_memory();
    return add_subtrees<Combiner>(total, inbox, cluster_.blocks, width,
                                  kChunk >> log2_of(int(args_.piece) * pieces));
  }

  // `column` is this thread's, and `step` the elements from line to line.
  template <class T, class F>
  REDUX_DEVICE void store(T* column, uint32_t step, F f) const {
    const uint32_t bytes = step * sizeof(T);
    for_each_run([&](int run) {
#pragma unroll 1
      for (int line = 0; line < int(args_.run_lines); line += kBatch) {
        const int first = batch_of(run, line);
        if (first >= lines_) continue;
        float values[kBatch];
        evaluate(values, f, first);
        const auto words = rounded<T, kBatch>(values);
        char* const address = reinterpret_cast<char*>(column) + uint64_t(bytes) * uint32_t(first);
        const auto put = [&](int i) {
          *reinterpret_cast<T*>(address + uint64_t(bytes) * uint32_t(place(i))) =
              element_of<T>(words, i);
        };
        if (first + kBatch <= lines_) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) put(i);
        } else {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (place(i) < lines_ - first) put(i);
          }
        }
      }
    });
  }

  static constexpr bool kHasBias =
      Program::kFormula == rows::Formula::kLayerNorm && !Program::kBackward;

  const Params& args_;
  const Cluster cluster_;
  int64_t first_outer_, first_column_;  // Of the block,
  int outers_, columns_;                // and how many it has.
  int64_t start_;                       // The piece's first line,
  int lines_;                           // and how many it has.
  int x_, grad_;                        // Where its first element lies in shared memory, in bytes.
  int outer_, column_, first_run_, rotation_;  // Of the thread, within the block.
  int step_ = 0, visit_, reductions_ = 0, exchanges_ = 0;
  bool staged_;
};

}  // namespace redux::cuda
