// The Row class for a long row at any alignment, held in shared memory. Threads loop over the row,
// so the cost of a reduction is shared by far more elements than registers could hold.
//
// A formula (common/rows/formulas.h) is one operator, such as softmax, written as a few passes over
// a row. A Row class holds the data between those passes, and formulas.h says what its public
// methods do.
//
//   row      |  piece of block 0  |  piece of block 1  | ...     the blocks of one cluster
//   piece    | tile | tile | ...  |                              its warps take tiles in turn
//   tile     | lane 0 | lane 1 | ... | lane 31 |                 a run of 32 elements for each lane
//
// A piece is staged, that is, copied to shared memory, once. A row that is too long even for a
// cluster is streamed: a lone block stages its pieces in turn, again for each pass. A staged piece
// keeps its misalignment, so that the copy can move whole vectors.
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum. Runs and tiles are subtrees. A vector is 16 bytes of
// elements.
#pragma once

#include "cuda/collectives/cluster.cuh"
#include "cuda/memory/staging.cuh"
#include "cuda/rows/arguments.cuh"

namespace redux::cuda {

template <class Passes, class In, class Out>
class LongRow : public RowBase<Passes, In> {
  using Base = RowBase<Passes, In>;
  using Base::buffers_, Base::in_range_, Base::is_leader_, Base::row_index_, Base::rows_;

  static constexpr int kSize = sizeof(In), kWidth = kPerVector<In>;
  static constexpr int kRun = 32, kTile = kRun * kWarp, kRunVectors = kRun / kWidth;

 public:
  using Params = LongRowParams;
  static constexpr int kBlocksPerMultiprocessor = 2;

  REDUX_DEVICE explicit LongRow(const RowArgs<Params>& args)
      : Base(args.rows, args.buffers),
        piece_(args.piece),
        prefetch_rows_(args.prefetch_rows),
        cluster_(args.config.cluster_blocks) {
    row_index_ = cluster_.index(), in_range_ = true;
    is_leader_ = cluster_.rank + threadIdx.x == 0;
    is_streamed_ = piece_ * cluster_.blocks < rows_.length;
    begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
    // The target is loaded first. Otherwise that load would wait behind those of the whole row.
    if (this->needs_target()) target_ = buffers_.target[row_index_];
    if (!is_streamed_) begin_staging(cluster_.rank * piece_);
    if (cluster_.blocks == 1) return;
    // A maximum gets one value from each warp of the cluster, and a sum one from each tile.
    for (int i = 0; i < Passes::kMaxReductions; ++i) {
      reduction(i).open(Passes::kTakesMax && i == 0 ? cluster_.blocks * warps()
                                                    : tiles(rows_.length));
    }
    cluster_.announce_start();
  }

  // A block takes only one row, so there is never a next one.
  REDUX_DEVICE bool next() const { return false; }

  REDUX_DEVICE int64_t target() const {
    return this->needs_target() ? this->checked_target(target_) : -1;
  }

  REDUX_DEVICE float max() {
    Vector maxima = repeated(In(-INFINITY));
    for_each_piece([&] {
      // The order of a maximum does not matter, so it reads aligned vectors wherever the piece
      // starts. A misaligned piece then reaches into one more vector, which is `take(bytes)`.
      const int bytes = tiles(piece_length_) * kTile * kSize, warp_bytes = kWarp * kVectorBytes;
      const auto take = [&](int offset) {
        maxima = elementwise_max<In>(maxima, load_aligned(shared_ + offset));
      };
      if (x_offset_ > 0) take(bytes);
#pragma unroll 1
      for (int offset = (threadIdx.x / kWarp * kTile + threadIdx.x % kWarp * kWidth) * kSize;
           offset < bytes; offset += warps() * kTile * kSize) {
#pragma unroll
        for (int vector = 0; vector < kRunVectors; ++vector) take(offset + vector * warp_bytes);
      }
    });
    const ClusterReduce reduce = reduction(reductions_made_++);
    reduce.add(cluster_.rank * warps() + threadIdx.x / kWarp,
               butterfly<Max>(max_of_vector<In>(maxima)));
    return reduce.total<Max, kChunk / kTile>(-INFINITY, cluster_.blocks * warps());
  }

  template <class F>
  REDUX_DEVICE float sum(F f) {
    const ClusterReduce reduce = reduction(reductions_made_++);
    const int lane = threadIdx.x % kWarp, first_tile = cluster_.rank * (piece_ / kTile);
    // Lanes start at different vectors of their runs, to avoid bank conflicts. With float32, lane 0
    // reads its vectors in the order 0 1 2 3 4 5 6 7, and lane 1 in the order 1 0 3 2 5 4 7 6. An
    // XOR only swaps the two operands of some additions in the tree, so it changes no bit.
    const int lane_start = lane * kRun + lane / (8 / kRunVectors) % kRunVectors * kWidth;
    float total = 0;
    for_each_piece([&] {
      with_alignment(/*first=*/0, [&](auto misaligned) {
#pragma unroll 1
        for (int tile = threadIdx.x / kWarp; tile < tiles(piece_length_); tile += warps()) {
          float totals[kRunVectors];
#pragma unroll
          for (int vector = 0; vector < kRunVectors; ++vector) {
            const int index = tile * kTile + (lane_start ^ vector * kWidth);
            float values[kWidth];
            evaluate<misaligned>(values, f, /*first=*/0, index, piece_length_ - index >= kWidth);
            if (!Passes::kTakesMax && piece_length_ - index < kWidth) {
#pragma unroll
              for (int i = 0; i < kWidth; ++i)
                values[i] = index + i < piece_length_ ? values[i] : 0;
            }
            totals[vector] = combine_tree<Sum>(values);
          }
          reduce.add(first_tile + tile, butterfly<Sum>(combine_tree<Sum>(totals)));
        }
      });
      total = reduce.total<Sum, kChunk / kTile>(total,
                                                tiles(is_streamed_ ? piece_length_ : rows_.length));
    });
    return total;
  }

  // Nothing is cached. Stored floats would crowd shared memory, which costs more than recomputing.
  template <class F>
  REDUX_DEVICE F cache(F f) const {
    return f;
  }

  template <class F>
  REDUX_DEVICE void write(F f) {
    write_to(static_cast<Out*>(buffers_.out) + row_index_ * rows_.length, f);
  }

  // This kernel does not sum over rows. It writes out each row's terms, and later kernels sum them.
  template <class F>
  REDUX_DEVICE void add_parameter_grad(int which, F f) {
    if (!buffers_.parameter_grads) return;
    write_to(
        buffers_.parameter_grads + (row_index_ * Passes::kParameterGrads + which) * rows_.length,
        f);
  }

 private:
  static REDUX_DEVICE int warps() { return blockDim.x / kWarp; }
  static REDUX_DEVICE int tiles(uint32_t elements) { return (elements + kTile - 1) / kTile; }

  // Returns the object through which the cluster's blocks share the formula's reduction number
  // `which`. Each reduction has its own memory.
  REDUX_DEVICE ClusterReduce reduction(int which) const {
    __shared__ ClusterReduce::Memory memory[Passes::kMaxReductions];
    // Only the first block writes a scalar result, so the others need not wait for the last total.
    const bool only_first_block = !Passes::kWritesRow && which == Passes::kMaxReductions - 1;
    return {memory[which], cluster_, only_first_block ? 1 : cluster_.blocks};
  }

  // Starts to copy the piece of one tensor to `offset` in shared memory, and prefetches that of a
  // later row. Returns the offset of the piece's first element.
  REDUX_DEVICE int stage_piece(const void* tensor, int64_t stride, int offset) const {
    const char* const base = static_cast<const char*>(tensor);
    const char* const address = base + (row_index_ * stride + piece_start_) * kSize;
    stage_many({base, ((rows_.count - 1) * stride + rows_.length) * kSize}, address,
               piece_length_ * kSize, shared_ + offset);
    if (threadIdx.x == 0 && prefetch_rows_ && row_index_ + prefetch_rows_ < rows_.count &&
        piece_length_ >= 2 * kWidth) {
      const char* const later =
          aligned_down(address + prefetch_rows_ * stride * kSize) + kVectorBytes;
      prefetch_range(later, (piece_length_ / kWidth - 1) * kVectorBytes);
    }
    return offset + misalignment(address);
  }

  REDUX_DEVICE void begin_staging(int64_t start) {
    piece_start_ = start;
    piece_length_ = smaller<int64_t>(rows_.length - start, piece_);
    is_staged_ = false;
    x_offset_ = stage_piece(buffers_.input, rows_.input_stride, /*offset=*/0);
    if constexpr (Passes::kReadsGrad)
      grad_offset_ =
          stage_piece(buffers_.grad, rows_.grad_stride, piece_ * kSize + 2 * kVectorBytes);
  }

  // Waits for the piece. A formula with a maximum reads past both its ends, so those are padded.
  REDUX_DEVICE void end_staging() {
    await_staging();
    cluster_.await_starts();
    is_staged_ = true;
    if (!Passes::kTakesMax || (x_offset_ == 0 && piece_length_ % kTile == 0)) return;
    In* const staged = reinterpret_cast<In*>(shared_);
    const int head = x_offset_ / kSize;
    if (int(threadIdx.x) < head) staged[threadIdx.x] = Base::kPadding;
#pragma unroll 1
    for (int index = piece_length_ + threadIdx.x; index < tiles(piece_length_) * kTile + kWidth;
         index += blockDim.x)
      staged[head + index] = Base::kPadding;
    __syncthreads();
  }

  // Calls `visit()` with each of this block's pieces in shared memory.
  template <class Visit>
  REDUX_DEVICE void for_each_piece(Visit visit) {
    int64_t start = 0;
#pragma unroll 1
    do {
      if (is_streamed_) {
        __syncthreads();
        begin_staging(start);
      }
      if (!is_staged_) end_staging();
      visit();
    } while (is_streamed_ && (start += piece_) < rows_.length);
  }

  // Calls `visit(std::true_type{})` if the staged vectors that start at element `first` are
  // misaligned, and otherwise `visit(std::false_type{})`.
  template <class Visit>
  REDUX_DEVICE void with_alignment(int first, Visit visit) const {
    const int offsets =
        (x_offset_ + first * kSize) | (Passes::kReadsGrad ? grad_offset_ + first * kSize : 0);
    offsets % kVectorBytes ? visit(std::true_type{}) : visit(std::false_type{});
  }

  // Returns the vector that starts `index` elements after byte `offset` of shared memory. `index`
  // must be a multiple of kWidth. A misaligned vector is shifted out of three aligned 8-byte loads.
  template <bool kMisaligned>
  REDUX_DEVICE Vector read(int offset, int index) const {
    if constexpr (!kMisaligned) return load_aligned(shared_ + (offset + index * kSize));
    Words<8> words{};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const uint2 pair = reinterpret_cast<uint2*>(shared_ + ((offset & -8) + index * kSize))[i];
      words.word[2 * i] = pair.x, words.word[2 * i + 1] = pair.y;
    }
    return shifted<In>(words, offset & 7);
  }

  // Computes `f` for kWidth elements, starting at element `first + index` of the piece. `index`
  // must be a multiple of kWidth. `aligned_parameters` says that the matching weights and biases
  // are whole, aligned vectors, so that they need not be read one by one.
  template <bool kMisaligned, class F>
  REDUX_DEVICE void evaluate(float (&values)[kWidth], F f, int first, int index,
                             bool aligned_parameters) const {
    const Vector x = read<kMisaligned>(x_offset_ + first * kSize, index);
    const Vector grad =
        Passes::kReadsGrad ? read<kMisaligned>(grad_offset_ + first * kSize, index) : x;
    index += first;
    float weights[kWidth], biases[kWidth];
    if (aligned_parameters) {
      this->weight().load(weights, piece_start_ + index);
      this->bias().load(biases, piece_start_ + index);
    } else {
      this->weight().gather(weights, piece_start_ + index, piece_length_ - index);
      this->bias().gather(biases, piece_start_ + index, piece_length_ - index);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = f(rows::Element{widened<In>(x, i), widened<In>(grad, i), weights[i], biases[i],
                                  piece_start_ + index, i});
    }
  }

  // Writes `f` of each element to `row`. The order does not matter here, so the vectors follow the
  // result's alignment. They cover [head, tail) of the piece, and the rest is written singly. For
  // example, 13 floats that start 4 bytes past a 16-byte boundary have a `head` of 3 and a `tail`
  // of 11. Threads 0 to 4 then write the single elements 0, 1, 2, 11 and 12.
  template <class T, class F>
  REDUX_DEVICE void write_to(T* row, F f) {
    for_each_piece([&] {
      T* const out = row + piece_start_;
      const int past_alignment = misalignment(reinterpret_cast<char*>(out)) / sizeof(T);
      const int head = min(piece_length_, -past_alignment & (kPerVector<T> - 1));
      const int tail = piece_length_ - ((piece_length_ - head) & (kWidth - 1));
      with_alignment(head, [&](auto misaligned) {
#pragma unroll(Passes::kNorm ? 1 : 2)
        for (int index = threadIdx.x * kWidth; index < tail - head; index += blockDim.x * kWidth) {
          float values[kWidth];
          evaluate<misaligned>(values, f, head, index, head % kWidth == 0);
          store_words(out + head + index, rounded<T, kWidth>(values));
        }
      });
      const int single = threadIdx.x + (int(threadIdx.x) < head ? 0 : tail - head);
      if (single >= piece_length_) return;
      const auto staged = [&](int offset) {
        return float(*reinterpret_cast<In*>(shared_ + offset + single * kSize));
      };
      const int64_t column = piece_start_ + single;
      out[single] =
          f(rows::Element{staged(x_offset_), Passes::kReadsGrad ? staged(grad_offset_) : 0,
                          this->weight()[column], this->bias()[column], column, 0});
    });
  }

  // The address of dynamic shared memory, kept in a register so that it is computed only once.
  char* const shared_ = shared_memory_in_register();
  const int piece_, prefetch_rows_;  // As in LongRowParams. `piece_` is a full piece's length.
  const Cluster cluster_;
  int64_t target_;
  int64_t piece_start_;         // The first column of the present piece.
  int piece_length_;            // Its elements, which are fewer than `piece_` at the row's end.
  int x_offset_, grad_offset_;  // Where its first element lies in shared memory, in bytes.
  int reductions_made_ = 0;
  bool is_streamed_, is_staged_;
};

}  // namespace redux::cuda
