// The Row class for many columns of an (outer, length, inner) tensor, held in shared memory. It
// also takes short rows that are not whole 16-byte vectors, as columns with an `inner` of 1.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as a few passes over
// a row. A Row class holds the data between those passes, and formulas.h says what its public
// methods do.
//
// The data is staged, that is, copied to shared memory, in vectors. Threads then read it back one
// element at a time. These are the terms:
//
//   outer   one (length, inner) matrix. A section is one row of it, across all columns.
//   strip   some neighbouring columns of one outer. A block takes a strip, or several whole outers.
//   piece   the sections that a block stages at a time
//   run     32 sections of one column, which one thread takes, in batches of 8
//
// The blocks of a cluster share long columns, a piece to each. Columns that are too long even for
// that are streamed: staged again for each pass. The cluster then moves down them in rounds, and in
// each round every block takes several pieces in turn.
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum. A run, a piece and a block's share of a round are all
// subtrees.
#pragma once

#include "cuda/collectives/block.cuh"
#include "cuda/collectives/cluster.cuh"
#include "cuda/memory/staging.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {

constexpr int kMaxSubtrees = 16;  // The most pieces per block in a round, or blocks per cluster.

// Returns `total` combined with the totals of `count` subtrees of one size. Those lie `stride`
// floats apart, from byte `offset` of shared memory. Each `per_chunk` of them make a chunk, and the
// chunks are added in turn. `count` is at most kMaxSubtrees, and `per_chunk` is a power of two.
template <class Combiner>
__device__ __noinline__ float add_subtrees(float total, int offset, int count, int stride,
                                           int per_chunk) {
  const float* const subtrees = reinterpret_cast<float*>(shared_memory<char>() + offset);
  float values[kMaxSubtrees];
#pragma unroll
  for (int i = 0; i < kMaxSubtrees; ++i)
    values[i] = i < count ? subtrees[i * stride] : Combiner::identity();
#pragma unroll
  for (int gap = 1; gap < kMaxSubtrees; gap *= 2) {
#pragma unroll
    for (int i = 0; i < kMaxSubtrees && gap < per_chunk; i += 2 * gap) {
      values[i] = Combiner::combine(values[i], values[i + gap]);
      values[i + gap] = Combiner::identity();
    }
  }
#pragma unroll
  for (const float value : values) total = Combiner::combine(total, value);
  return total;
}

// Starts to copy evenly spaced ranges of bytes to byte `offset` of shared memory. Every pass may
// call this, so it is not inlined, which keeps the code small.
static __device__ __noinline__ void stage_ranges(Bounds tensor, const char* address, Ranges ranges,
                                                 SmallDivisor threads_per_range, int offset) {
  char* const staged = shared_memory<char>() + offset;
  if (ranges.stride == ranges.bytes)
    return stage(tensor, address, ranges.count * ranges.bytes, staged);
  stage(tensor, address, ranges, threads_per_range, staged);
}

template <class Passes, class In, class Out>
class Strip : public RowBase<Passes, In> {
  using Base = RowBase<Passes, In>;
  using Base::buffers_, Base::in_range_, Base::is_leader_, Base::row_index_, Base::rows_;

  static constexpr int kSize = sizeof(In), kBatch = 8, kRun = 4 * kBatch;
  static constexpr int kParameterGrads = Passes::kParameterGrads;

  // Where this thread's column of one tensor lies in shared memory, in bytes.
  struct StagedColumn {
    int offset, section_stride;
  };

 public:
  using Params = StripParams;
  static constexpr int kBlocksPerMultiprocessor = 2;

  REDUX_DEVICE explicit Strip(const RowArgs<Params>& args)
      : Base(args.rows, args.buffers),
        args_(args),
        cluster_(Passes::kNorm ? 1 : args.config.cluster_blocks) {
    const auto [outer, strip] = divide(int64_t(cluster_.index()), args.strips);
    first_outer_ = outer * args.outers, first_column_ = strip * args.across.value;
    outers_ = smaller(args.outers, args.all_outers - first_outer_);
    columns_ = smaller(args.across.value, rows_.inner - first_column_);
    begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
    if (!is_streamed()) begin_staging(cluster_.rank * args.piece);
    if constexpr (Passes::kNorm) stage_parameters();
    choose_column();
    if (cluster_.blocks > 1) sync_cluster();
  }

  // Moves on to this thread's next column, and returns whether it has one. After the last, the
  // block sums its rows' terms of a norm's parameter gradients, and writes that subtree.
  REDUX_DEVICE bool next() {
    if (++step_ < int(args_.steps)) {
      choose_column();
      return true;
    }
    if (kParameterGrads && buffers_.parameter_grads) {
      float* const terms = floats(args_.memory.parameter_grads);
      reduce_columns<Sum>(terms, outers_, args_.parameter_grad_floats);
#pragma unroll 1
      for (int i = threadIdx.x; i < int(args_.parameter_grad_floats.value); i += blockDim.x)
        buffers_.parameter_grads[blockIdx.x * args_.parameter_grad_floats.value + i] = terms[i];
    }
    return false;
  }

  REDUX_DEVICE float x_at(int64_t section) const {
    const int64_t first =
        (first_outer_ + outer_) * outer_stride(rows_.input_stride) + first_column_;
    return static_cast<const In*>(buffers_.input)[first + section * rows_.inner + column_];
  }

  REDUX_DEVICE float max() {
    return reduce<Max>([](const rows::Element& element) { return element.x; });
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    return reduce<Sum>(f);
  }

  template <class F>
  REDUX_DEVICE F cache(F f) const {
    return f;  // Nothing is cached.
  }

  // A block that takes a strip writes its results directly. If it takes whole outers, a warp's
  // stores would lie far apart. So those results are collected in shared memory, and stored in
  // vectors after the last step.
  template <class F>
  REDUX_DEVICE void write(F f) {
    for_each_piece([&] {
      Out* const out = static_cast<Out*>(buffers_.out) +
                       (first_outer_ * rows_.length + first_section_) * rows_.inner + first_column_;
      Out* const staged = reinterpret_cast<Out*>(shared_memory<char>() + int(args_.memory.out) +
                                                 misalignment(reinterpret_cast<char*>(out)));
      const int outer_size = sections_ * int(args_.across.value);
      store((is_strip() ? out : staged + outer_ * outer_size) + column_, rows_.inner, f);
      if (!is_strip() && step_ + 1 == int(args_.steps)) unstage(out, staged, outers_ * outer_size);
    });
  }

  // Leaves this row's terms in shared memory, for `next` to sum.
  template <class F>
  REDUX_DEVICE void add_parameter_grad(int which, F f) const {
    if (!buffers_.parameter_grads) return;
    store(floats(args_.memory.parameter_grads) + (outer_ * kParameterGrads + which) * sections_,
          /*stride=*/1, f);
  }

 private:
  static REDUX_DEVICE float* floats(int offset) {
    return reinterpret_cast<float*>(shared_memory<char>() + offset);
  }

  // These two return whether a block takes only part of an outer's columns (`shift` is positive if
  // an outer has several strips), and whether it stages several pieces per pass. A norm comes here
  // only with short rows, so for a norm both are false at compile time.
  REDUX_DEVICE bool is_strip() const { return !Passes::kNorm && int(args_.strips.shift) > 0; }
  REDUX_DEVICE bool is_streamed() const { return !Passes::kNorm && int(args_.visits) > 1; }

  REDUX_DEVICE int64_t outer_stride(int64_t row_stride) const {
    return rows_.inner > 1 ? rows_.length * rows_.inner : row_stride;
  }

  // Finds this thread's column and first run for this step. A thread's number is split into (outer,
  // run, column), of which the column varies fastest. With 3 columns per outer (`across`) and 2
  // threads per column (`down`), thread 10 takes outer 1, run 1 and column 1.
  REDUX_DEVICE void choose_column() {
    const auto [outer_and_run, column] =
        divide(int(step_ * blockDim.x + threadIdx.x), args_.across);
    const auto [outer, run] = divide(outer_and_run, args_.down);
    in_range_ = outer < outers_ && column < columns_, is_leader_ = run + cluster_.rank == 0;
    outer_ = in_range_ ? outer : 0, column_ = in_range_ ? column : 0, first_run_ = run;
    row_index_ = (first_outer_ + outer_) * rows_.inner + first_column_ + column_;
    // Runs start at different sections, to avoid bank conflicts: a thread takes section i ^
    // rotation_ in place of section i. An XOR only swaps the two operands of some additions in the
    // tree, so it changes no bit.
    rotation_ = (outer * int(args_.rotation_per_outer) + run) & int(args_.rotation_mask);
  }

  // Starts to copy the piece of one tensor to `offset` in shared memory. Returns the offset of the
  // piece's first element.
  REDUX_DEVICE int stage_piece(const void* tensor, int64_t row_stride, int pitch,
                               int offset) const {
    const char* const base = static_cast<const char*>(tensor);
    const int64_t outer_bytes = outer_stride(row_stride) * kSize,
                  section_bytes = rows_.inner * kSize;
    const char* const address =
        base + first_outer_ * outer_bytes + first_section_ * section_bytes + first_column_ * kSize;
    const int bytes = sections_ * section_bytes;
    const Ranges ranges = is_strip()
                              ? Ranges{sections_, columns_ * kSize, section_bytes, pitch}
                              : Ranges{outers_, bytes, outers_ > 1 ? outer_bytes : bytes, pitch};
    if (sections_ > 0) {
      stage_ranges({base, (args_.all_outers - 1) * outer_bytes + rows_.length * section_bytes},
                   address, ranges, args_.threads_per_range, offset);
    }
    return offset + misalignment(address);
  }

  // Starts to stage the piece from this section on. Past the columns' end, a piece has no sections.
  REDUX_DEVICE void begin_staging(int64_t section) {
    first_section_ = smaller(section, rows_.length);
    sections_ = smaller(rows_.length - first_section_, args_.piece);
    is_staged_ = false;
    const StripMemory& memory = args_.memory;
    x_offset_ = stage_piece(buffers_.input, rows_.input_stride, memory.input_pitch, /*offset=*/0);
    if constexpr (Passes::kReadsGrad)
      grad_offset_ = stage_piece(buffers_.grad, rows_.grad_stride, memory.grad_pitch, memory.grad);
  }

  REDUX_DEVICE void stage_parameters() const {
    float* const weights = floats(args_.memory.parameters);
#pragma unroll 1
    for (int section = threadIdx.x; section < sections_; section += blockDim.x) {
      weights[section] = this->weight()[section];
      if constexpr (Passes::kReadsBias) weights[sections_ + section] = this->bias()[section];
    }
  }

  // Calls `visit()` with each of this block's pieces in shared memory. Every block of the cluster
  // makes the same number of visits. With two blocks and two pieces per round, block 0 takes pieces
  // 0, 1, 4, 5, ... and block 1 takes pieces 2, 3, 6, 7, ...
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
      if (!is_staged_) {
        await_staging();
        is_staged_ = true;
      }
      visit();
    } while (is_streamed() && ++visit_ < int(args_.visits));
  }

  REDUX_DEVICE StagedColumn staged_column(int offset, int pitch) const {
    return {offset + outer_ * pitch + column_ * kSize,
            is_strip() ? pitch : int(rows_.inner) * kSize};
  }

  // These two apply the XOR with `rotation_`. Its high bits choose a batch of the run, and its low
  // three bits choose a section of that batch. A `rotation_` of 9 takes the batches that start at
  // sections 8, 0, 24 and 16, and the sections of each in the order 1 0 3 2 5 4 7 6.
  REDUX_DEVICE int batch_start(int run, int section) const {
    return run * kRun + (section ^ (rotation_ & -kBatch));
  }
  REDUX_DEVICE int rotated(int i) const { return i ^ (rotation_ & (kBatch - 1)); }

  // Computes `f` for the batch from section `first`, in rotated order. Past the end, it gets
  // padding.
  template <class F>
  REDUX_DEVICE void evaluate(float (&values)[kBatch], F f, int first) const {
    const StagedColumn x = staged_column(x_offset_, args_.memory.input_pitch);
    const StagedColumn grad =
        Passes::kReadsGrad ? staged_column(grad_offset_, args_.memory.grad_pitch) : x;
    const float* const weights = floats(args_.memory.parameters) + first;
    rows::Element elements[kBatch];
    const auto load = [&](int i) {
      const auto read = [&](StagedColumn from) {
        const char* const batch =
            shared_memory<char>() + (from.offset + first * from.section_stride);
        return float(*reinterpret_cast<const In*>(batch + rotated(i) * from.section_stride));
      };
      elements[i].x = read(x), elements[i].grad = read(grad);
      if constexpr (Passes::kNorm) elements[i].weight = weights[rotated(i)];
      if constexpr (Passes::kReadsBias) elements[i].bias = weights[sections_ + rotated(i)];
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      elements[i] = {Base::kPadding, /*grad=*/0,
                     /*weight=*/1,
                     /*bias=*/0,     first_section_ + first,
                     rotated(i)};
    for_each_in_batch(first, load);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = f(elements[i]);
  }

  // Calls `visit(i)` for each `i` whose rotated section of the batch is in the piece. A whole batch
  // needs no tests.
  template <class Visit>
  REDUX_DEVICE void for_each_in_batch(int first, const Visit& visit) const {
    if (first + kBatch <= sections_) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(i);
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rotated(i) < sections_ - first) visit(i);
      }
    }
  }

  // Calls `visit(run)` for each of this thread's runs in the piece.
  template <class Visit>
  REDUX_DEVICE void for_each_run(Visit visit) const {
    if (!in_range_) return;
#pragma unroll 1
    for (int run = first_run_; run * kRun < sections_; run += int(args_.down.value)) visit(run);
  }

  // Returns the tree over a run's four batches: (0 + 1) + (2 + 3).
  template <class Combiner, class F>
  REDUX_DEVICE float reduce_run(F f, int run) const {
    float first_pair = Combiner::identity(), pair = first_pair;
#pragma unroll 1
    for (int section = 0; section < int(args_.run_sections); section += kBatch) {
      const int first = batch_start(run, section);
      if (section == 2 * kBatch) first_pair = pair, pair = Combiner::identity();
      if (first >= sections_) continue;
      float values[kBatch];
      evaluate(values, f, first);
      if (!Passes::kTakesMax && first + kBatch > sections_) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) values[i] = rotated(i) < sections_ - first ? values[i] : 0;
      }
      pair = Combiner::combine(pair, combine_tree<Combiner>(values));
    }
    return Combiner::combine(first_pair, pair);
  }

  // Returns the total of `f` down this thread's whole column.
  template <class Combiner, class F>
  REDUX_DEVICE float reduce(F f) {
    const int width = args_.width.value, block_column = outer_ * int(args_.across.value) + column_;
    const int runs = (int(args_.piece) + kRun - 1) / kRun;
    float total = Combiner::identity();
    for_each_piece([&] {
      // Two arrays take turns, so that neither is written while its total is still being read.
      float* const run_totals =
          floats(args_.memory.run_totals) + (reductions_made_++ & 1) * runs * width;
      for_each_run([&](int run) {
        const float run_total = reduce_run<Combiner>(f, run);
        if (runs == 1) {
          total = run_total;
        } else {
          run_totals[run * width + block_column] = run_total;
        }
      });
      if (runs == 1) return;
      reduce_columns<Combiner>(run_totals, (sections_ + kRun - 1) / kRun, args_.width);
      const float piece_total = sections_ > 0 ? run_totals[block_column] : Combiner::identity();
      total = cluster_.blocks > 1 || is_streamed()
                  ? add_piece<Combiner>(total, piece_total, block_column)
                  : piece_total;
    });
    return total;
  }

  // Takes the total of this block's present piece as `subtree`, and returns the column's running
  // total. That changes only at the end of a round, when each block sends the sum of its own pieces
  // to the inbox of every block of the cluster. The factors of 4 turn floats into bytes.
  template <class Combiner>
  REDUX_DEVICE float add_piece(float total, float subtree, int block_column) {
    const StripMemory& memory = args_.memory;
    const int width = args_.width.value, pieces = args_.pieces, in_round = visit_ & (pieces - 1);
    const bool sends = in_range_ && first_run_ == 0;
    if (sends) floats(memory.piece_totals)[in_round * width + block_column] = subtree;
    if (in_round + 1 < pieces) return total;
    const int inbox =
        memory.inbox + 4 * ((exchanges_made_++ & 1) * cluster_.blocks * width + block_column);
    if (sends) {
      if (pieces > 1)
        subtree = add_subtrees<Combiner>(
            Combiner::identity(), memory.piece_totals + 4 * block_column, pieces, width, pieces);
      cluster_.store_in_all(floats(inbox) + cluster_.rank * width, subtree);
    }
    cluster_.sync_memory();
    return add_subtrees<Combiner>(total, inbox, cluster_.blocks, width,
                                  kChunk >> log2_of(int(args_.piece) * pieces));
  }

  // Stores `f` of this thread's runs in the piece. `column` points to the column's first section,
  // and the sections are `stride` elements apart.
  template <class T, class F>
  REDUX_DEVICE void store(T* column, uint32_t stride, F f) const {
    const uint32_t section_bytes = stride * sizeof(T);
    for_each_run([&](int run) {
#pragma unroll 1
      for (int section = 0; section < int(args_.run_sections); section += kBatch) {
        const int first = batch_start(run, section);
        if (first >= sections_) continue;
        float values[kBatch];
        evaluate(values, f, first);
        const auto words = rounded<T, kBatch>(values);
        char* const batch =
            reinterpret_cast<char*>(column) + uint64_t(section_bytes) * uint32_t(first);
        for_each_in_batch(first, [&](int i) {
          *reinterpret_cast<T*>(batch + uint64_t(section_bytes) * uint32_t(rotated(i))) =
              element_of<T>(words, i);
        });
      }
    });
  }

  const Params& args_;
  const Cluster cluster_;
  // The block's outers, and its columns in each.
  int64_t first_outer_, first_column_;
  int outers_, columns_;
  // The present piece, and where its first element lies in shared memory, in bytes.
  int64_t first_section_;
  int sections_;
  int x_offset_, grad_offset_;
  // This thread's part, counted within the block.
  int outer_, column_, first_run_, rotation_;
  int step_ = 0, visit_, reductions_made_ = 0, exchanges_made_ = 0;
  bool is_staged_;
};

}  // namespace redux::cuda
