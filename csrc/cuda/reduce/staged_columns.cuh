// Neighbouring columns of narrow elements, whose rows start anywhere. A block copies them to shared
// memory a tile at a time. There a thread walks down a word of columns, at one shift for each row.
#pragma once

#include "cuda/reduce/trees.cuh"

namespace redux::cuda {

// The subtrees of one word of staged columns.
template <class R>
struct WordOfColumns {
  using Element = typename R::Element;
  static constexpr int kWidth = 4 / sizeof(Element), kBatch = 8;
  static constexpr bool kWhole = Wordwise<R>::kExists;
  // A thread takes at most 2^16 rows, so a sum of integers fits in 32 bits.
  static constexpr bool kIntegerSum = Wordwise<R>::template kIs<Add<uint64_t>>;
  using Combiner =
      std::conditional_t<kWhole, Wordwise<R>, std::conditional_t<kIntegerSum, Add<int32_t>, R>>;
  static constexpr int kCount = kWhole ? 1 : kWidth;
  using Accs = typename Combiner::Acc[kCount];

  uint32_t top;   // Its first row, as an address in shared memory.
  int pitch;      // Bytes from one row to the next.
  int64_t first;  // That row's place in the column.

  // Over `rows` of them, any number up to `depth`.
  REDUX_DEVICE void reduce(Accs& totals, int rows, int depth) const {
    const auto batch = [&](int index, Accs& accs) {
      const int done = index * kBatch;
      if (rows - done >= kBatch) return subtree<kBatch>(accs, done);
      // A short batch is a subtree for each bit of its length, the smallest innermost.
      const int left = max(rows - done, 0);
#pragma unroll
      for (auto& acc : accs) acc = Combiner::identity();
      if (left & 1) subtree<1>(accs, done + (left & 6));
      if (left & 2) add_subtree<2>(accs, done + (left & 4));
      if (left & 4) add_subtree<4>(accs, done);
    };
    if (depth <= kBatch) return batch(0, totals);
    combine_batches<Combiner>(totals, ceil_div(depth, kBatch), batch);
  }

  static REDUX_DEVICE void add(Accs& totals, const Accs& more) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] = Combiner::combine(more[i], totals[i]);
  }

  static REDUX_DEVICE typename R::Acc column(const Accs& totals, int i) {
    if constexpr (kWhole) {
      return R::lift(element_of<Element>(Words<1>{{totals[0]}}, i), 0);
    } else {
      return totals[i];
    }
  }

 private:
  template <int kRows>
  REDUX_DEVICE void subtree(Accs& accs, int done) const {
    Words<kRows> words;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // Rows that are four apart have the same shift.
      const uint32_t at = top + (done + row % 4) * pitch;
      const auto* word =
          static_cast<const uint32_t*>(__cvta_shared_to_generic((at & ~3u) + (row & -4) * pitch));
      words.word[row] = __funnelshift_r(word[0], word[1], 8 * at);
    }
    if constexpr (kWhole) {
      accs[0] = combine_tree<Combiner>(words.word);
    } else if constexpr (kIntegerSum && kWidth == 4 && R::kLift == Lift::kSame) {
      using Sum = std::conditional_t<std::is_signed_v<Element>, int32_t, uint32_t>;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Sum sum = 0;
#pragma unroll
        for (const Sum word : words.word) sum = __dp4a(word, Sum(1) << 8 * i, sum);
        accs[i] = sum;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Register<Element> down[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row) down[row] = widened<Element>(words, row * kWidth + i);
        accs[i] = R::reduce(down, first + done);
      }
    }
  }

  template <int kRows>
  REDUX_DEVICE void add_subtree(Accs& totals, int done) const {
    Accs accs;
    subtree<kRows>(accs, done);
    add(totals, accs);
  }
};

// A block takes one split of a strip of columns, in one or more outers. It stages a tile as one
// range, or a range for each outer, or one for each row. A split of several tiles has no order to
// keep, one outer, and a thread for each word of each subtree.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, kBlocksOf64Registers)
    staged_columns(const __grid_constant__ FamilyArgs<StagedColumnsParams> p) {
  using Word = WordOfColumns<R>;
  using Acc = typename R::Acc;
  using Result = typename R::Result;
  constexpr int kSize = sizeof(typename R::Element), kWidth = Word::kWidth;
  const Geometry& g = p.geometry;
  const StagedColumnsParams& f = p.family;

  const auto [group, split] = p.task(blockIdx.x);
  const auto [outer_group, strip] = divide(group, f.strips_per_outer);
  const int across = f.words_per_strip.value, down = f.subtrees_per_tile, depth = f.subtree_length;
  const int64_t first_outer = outer_group * f.outers_per_block.value,
                start = split * p.splits.length;
  const int64_t first_column = strip * (across * kWidth);
  const int64_t first_row = first_outer * g.inner + first_column;
  const int outers = smaller(f.outers_per_block.value, g.outer - first_outer);
  const int columns = smaller<int64_t>(across * kWidth, g.inner - first_column);
  const int length = p.split_length(split), tile_rows = down * depth;
  const int64_t stride = g.reduce_stride * kSize;
  const bool by_outers = int(f.staging.pitch) && int(f.outers_per_block.value) > 1;
  const int pitch = int(f.staging.pitch) && !by_outers ? f.staging.pitch : stride;
  const int outer_pitch = by_outers ? f.staging.pitch : g.outer_stride * kSize;
  const int slots = int(f.outers_per_block.value) * down * across,
            subtree_pitch = outers * columns | 1;
  const char* source =
      p.input + (first_outer * g.outer_stride + first_column) * kSize + start * stride;

  char* shared = pinned_shared_memory();
  char* kept = shared + int(f.staging.bytes) * (int(p.splits.length) > tile_rows ? 2 : 1);
  Result* out = static_cast<Result*>(p.out) + first_row;
  Result* results = reinterpret_cast<Result*>(kept + misalignment(reinterpret_cast<char*>(out)));
  Acc* subtrees = reinterpret_cast<Acc*>(kept);

  const auto stage_tile = [&](int done, char* staged) {
    const char* top = source + done * stride;
    const int rows = min(tile_rows, length - done), bytes = (rows - 1) * pitch + columns * kSize;
    if (!int(f.staging.pitch))
      return stage(p.bounds(), top, (outers - 1) * outer_pitch + bytes, staged);
    stage(p.bounds(), top,
          by_outers ? Ranges{outers, bytes, g.outer_stride * kSize, outer_pitch}
                    : Ranges{rows, columns * kSize, stride, pitch},
          f.staging.threads_per_range, staged);
  };
  typename Word::Accs totals;
  const auto reduce_tile = [&](int done, const char* staged, bool last) {
    const uint32_t top = __cvta_generic_to_shared(staged) + misalignment(source + done * stride);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      const auto [line, x] = divide(slot, f.words_per_strip);
      const auto [y, outer] = divide(line, f.outers_per_block);
      const int width = columns - x * kWidth, first = done + y * depth;
      if (width <= 0 || outer >= outers) continue;
      const Word word{top + outer * outer_pitch + y * depth * pitch + 4 * x, pitch, start + first};
      typename Word::Accs accs;
      word.reduce(accs, min(depth, length - first), depth);
      if (done > 0) Word::add(accs, totals);
#pragma unroll
      for (int i = 0; i < Word::kCount; ++i) totals[i] = accs[i];
      if (!last) continue;

      const int row = outer * columns + x * kWidth;
      const auto keep = [&](auto* place, auto convert) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (i == 0 || i < width) place[i] = convert(Word::column(totals, i));
        }
      };
      if (!int(f.stages_results)) {
        keep(subtrees + y * subtree_pitch + row, [](Acc acc) { return acc; });
      } else if (p.recipe.finish == Finish::kNone || !R::kOrdered) {
        keep(results + row, [](Acc acc) { return Result(R::finish(acc, Finish::kNone, 0)); });
      } else {
        keep(results + row,
             [&](Acc acc) { return Result(R::finish(acc, p.recipe.finish, g.length)); });
      }
    }
  };

  if (!begin_launch(p)) return;
  if constexpr (R::kOrdered) {
    stage_tile(0, shared);
    await_staging();
    reduce_tile(0, shared, true);
  } else {
    // Double buffering: the next tile is copied while this one is reduced.
#pragma unroll 1
    for (int done = -tile_rows, next = 0; done < length; done += tile_rows) {
      const bool last = done + tile_rows >= length;
      if (done > 0) __syncthreads();
      last ? __pipeline_commit() : stage_tile(done + tile_rows, shared + next);
      next ^= int(f.staging.bytes);
      if (done < 0) continue;
      await_staging<1>();
      reduce_tile(done, shared + next, last);
    }
  }
  if (int(f.stages_results)) return unstage(out, results, outers * columns);
  finish_rows<R>(p, first_row, outers * columns, split, down, subtree_pitch,
                 [&](int row) { return subtrees + row; });
}

}  // namespace redux::cuda
