// Attention on the CPU, forward and backward. docs/products.md gives the steps.
//
// Each thread takes one tile at a time. In the pass over the queries, a tile is up to 64 queries,
// and it goes through the blocks of keys with an online softmax. That gives the result in a forward
// call, and the queries' gradient in a backward call. A backward call then makes a pass over the
// keys. There a tile is up to 64 keys, and it goes through the queries in order, to sum the
// gradients of the keys and the values.
//
// A tile is held transposed, with one column per query (or key), so that a vector spans several of
// them. The other operand of each product is broadcast one element at a time, and needs no
// transposition. A key is "hidden" from a query that may not attend to it, and otherwise "seen".
#include <utility>

#include "cpu/attention/softmax.h"
#include "cpu/groups/in_place.h"
#include "cpu/matrices/matrices.h"

namespace redux::cpu {
namespace {

// The launcher's buffers, in order. An absent mask is null, and the last four exist only in a
// backward call.
enum Buffer { kQuery, kKey, kValue, kMask, kOut, kGrad, kQueryGrad, kKeyGrad, kValueGrad };

// Returns the number of columns, padding included, for a tile of `count` queries or keys. That is a
// multiple of 16, unless a single vector of kLanes = 8 holds the whole tile.
int64_t padded_columns(int64_t count) {
  return count <= kLanes ? kLanes : round_up(count, 2 * kLanes);
}

// The parts of one thread's temporary memory. `width` is the larger of the head size and the value
// size.
template <class T>
struct Scratch {
  static int64_t size(int64_t width) { return kTileSize * (4 * kKeysPerBlock + 8 * width); }

  Scratch(T* memory, int64_t width) {
    for (T** part : {&scores, &weight_grads, &mask_terms})
      *part = std::exchange(memory, memory + kKeysPerBlock * kTileSize);
    for (T** part :
         {&tile_inputs[0], &tile_inputs[1], &totals[0], &totals[1], &staged[0], &staged[1], &spare})
      *part = std::exchange(memory, memory + kTileSize * width);
  }

  T *scores, *weight_grads, *mask_terms;  // As in a KeyBlock (softmax.h).
  T* tile_inputs[2];  // The tile's queries and result gradients, or its keys and values.
  T* totals[2];       // The sums that become the tile's results.
  T* staged[2];       // Rows of the other operands, if they must be converted to T.
  T* spare;           // The remaining memory, for `multiply_used_columns`.
};

// Returns a view of `count` rows of `size` elements of T. That is `rows` itself if it holds T, and
// otherwise a converted copy in `staged`.
template <class T>
View widened(View rows, int64_t count, int64_t size, T* staged) {
  if (rows.dtype == kDtype<T>) return rows;
  copy(rows, view_of(staged, size), count, size);
  return view_of(staged, size);
}

// Computes `multiply` (matrices.h) where only the first `count` columns of `right` and `sums` are
// in use. If those are very few, as in decoding, most of each vector would be wasted. It then
// computes the transposed product, which is faster even if `left` has to be copied for it.
template <class T>
void multiply_used_columns(View left, View right, View sums, int64_t rows, int64_t count,
                           int64_t depth, bool accumulate, T* spare) {
  constexpr int64_t kFewColumns = 4;
  if (count > kFewColumns || rows % kLanes != 0) {
    return multiply<T>(left, right, sums, rows, padded_columns(count), depth, accumulate);
  }
  const View sums_transposed = view_of(spare, rows);
  const View left_transposed =
      left.row_stride == 1 ? left.transposed() : view_of(spare + count * rows, rows);
  if (left.row_stride != 1) copy(left.transposed(), left_transposed, depth, rows);
  if (accumulate) copy(sums.transposed(), sums_transposed, count, rows);
  multiply<T>(right.transposed(), left_transposed, sums_transposed, count, rows, depth, accumulate);
  copy(sums_transposed, sums.transposed(), count, rows);
}

// Multiplies each column of the totals by its entry of `inverse_sums`, unless that pointer is null,
// and then by `scale`. Adding 0 turns -0.0 into +0.0. Otherwise the sign of a zero could depend on
// how many hidden keys were skipped.
template <class T>
void finish(T* totals, int64_t rows, int64_t columns, const T* inverse_sums, T scale) {
  for (int64_t row = 0; row < rows; ++row, totals += columns) {
    for (int64_t i = 0; i < columns; ++i)
      totals[i] = (inverse_sums ? totals[i] * inverse_sums[i] : totals[i]) * scale + 0;
  }
}

// Runs one call, with arithmetic in T, which is float or double.
template <class T>
class Passes {
 public:
  Passes(const Attention& call, void* const* buffers)
      : call_(call),
        buffers_(buffers),
        masks_(call, buffers[kMask]),
        packed_heads_(call.mask.head ? 1 : call.group_size),
        width_(std::max(call.head_size, call.value_size)),
        statistics_(
            allocate<Statistics<T>>(call.backward ? call.batch * call.heads * call.queries : 0)) {}

  // Returns null, or an error message.
  const char* run() {
    if (!statistics_) return kOutOfHostMemory;
    if (const char* error = masks_.find_spans()) return error;
    const int64_t scratch_size = Scratch<T>::size(width_), work_per_score = width_ + 1;
    // A pack is a set of `packed_heads_` query heads that share their tiles. `matrix` counts the
    // (batch, pack) pairs in this pass, and the (batch, key head) pairs in the pass over the keys.
    const int64_t packs = call_.heads / packed_heads_;
    const int64_t query_tiles = ceil_div(call_.queries * packed_heads_, kTileSize);
    const auto query_task = [&](int64_t task, T* memory) {
      // The last tiles of a causal head are the longest, so they come first.
      const int64_t matrix = task / query_tiles, tile = query_tiles - 1 - task % query_tiles;
      run_query_tile(matrix / packs, matrix % packs * packed_heads_, tile, {memory, width_});
    };
    int64_t tasks = call_.batch * packs * query_tiles;
    const char* error =
        for_each_task<T>(tasks, call_.keys * work_per_score, scratch_size, query_task);
    if (error || !call_.backward) return error;

    const int64_t key_heads = call_.heads / call_.group_size;
    const int64_t key_tiles = ceil_div(call_.keys, kTileSize);
    const auto key_task = [&](int64_t task, T* memory) {
      const int64_t matrix = task / key_tiles, first_key = task % key_tiles * kTileSize;
      run_key_tile(matrix / key_heads, matrix % key_heads, first_key, {memory, width_});
    };
    tasks = call_.batch * key_heads * key_tiles;
    return for_each_task<T>(tasks, call_.queries * work_per_score, scratch_size, key_task);
  }

 private:
  // Returns one head of a tensor, from `row` on.
  View rows_of(Buffer buffer, int64_t batch, int64_t head, int64_t row) const {
    const Strides* by_buffer[] = {&call_.query,      &call_.key,      &call_.value,
                                  &call_.mask,       &call_.out,      &call_.grad,
                                  &call_.query_grad, &call_.key_grad, &call_.value_grad};
    const Strides& strides = *by_buffer[buffer];
    const View tensor{buffers_[buffer], call_.element, strides.row, 1};
    return tensor.moved(batch * strides.batch + head * strides.head + row * strides.row);
  }

  Statistics<T>* statistics(int64_t batch, int64_t head, int64_t query) const {
    return &statistics_[(batch * call_.heads + head) * call_.queries + query];
  }

  // Computes the results, or the gradients, of one tile of queries. The columns go through the
  // packed heads first, and then on to the next query. With two packed heads, the columns of tile 0
  // are (query 0, head 0), (query 0, head 1), (query 1, head 0), and so on.
  void run_query_tile(int64_t batch, int64_t first_head, int64_t tile, Scratch<T> scratch) const {
    const int64_t first_row = tile * kTileSize;
    const int64_t count = std::min(kTileSize, call_.queries * packed_heads_ - first_row);
    const int64_t columns = padded_columns(count);
    const auto head_of = [&](int64_t column) {
      return first_head + (first_row + column) % packed_heads_;
    };
    const auto query_of = [&](int64_t column) { return (first_row + column) / packed_heads_; };
    const auto tile_matrix = [&](T* data) { return view_of(data, columns); };
    // `load` transposes the tile's rows of a tensor into the columns of a matrix, and `store` does
    // the reverse. The rows are not evenly spaced in the tensor, so they pass through `gathered`.
    const View gathered = view_of(scratch.staged[0], width_);
    const auto load = [&](Buffer buffer, int64_t size, T* target) {
      for (int64_t i = 0; i < count; ++i)
        copy(rows_of(buffer, batch, head_of(i), query_of(i)), gathered.from(i, 0), /*rows=*/1,
             size);
      std::fill_n(scratch.staged[0] + count * width_, (columns - count) * width_, T(0));
      copy(gathered, tile_matrix(target).transposed(), columns, size);
    };
    const auto store = [&](Buffer buffer, int64_t size, T* source) {
      copy(tile_matrix(source).transposed(), gathered, columns, size);
      for (int64_t i = 0; i < count; ++i)
        copy(gathered.from(i, 0), rows_of(buffer, batch, head_of(i), query_of(i)), /*rows=*/1,
             size);
    };

    T *queries = scratch.tile_inputs[0], *grads = scratch.tile_inputs[1],
      *totals = scratch.totals[0];
    T deltas[kTileSize], inverse_sums[kTileSize];
    load(kQuery, call_.head_size, queries);
    if (call_.backward) {
      // Each query's delta is `grad . out`. `totals` serves as temporary memory here.
      load(kGrad, call_.value_size, grads);
      load(kOut, call_.value_size, totals);
      for (int64_t i = 0; i < call_.value_size * columns; ++i) totals[i] *= grads[i];
      for (int64_t i = 0; i < columns; ++i)
        deltas[i] = reduce_in_place<Add<T>>(totals + i, call_.value_size, columns);
    }
    // Find the range of keys that any of the tile's queries may see, and the range common to all.
    Span seen_by_any{call_.keys, 0, /*is_unmasked=*/false},
        seen_by_all{0, call_.keys, /*is_unmasked=*/true};
    for (int64_t i = 0; i < count; ++i) {
      const Span span = masks_.span(batch, first_head, query_of(i));
      seen_by_any = {std::min(seen_by_any.first, span.first), std::max(seen_by_any.end, span.end),
                     /*is_unmasked=*/false};
      seen_by_all = {std::max(seen_by_all.first, span.first), std::min(seen_by_all.end, span.end),
                     seen_by_all.is_unmasked && span.is_unmasked};
    }
    const int64_t result_size = call_.backward ? call_.head_size : call_.value_size;
    OnlineSoftmax<T> softmax;
    std::fill_n(softmax.max_score, columns, kHiddenScore<T>),
        std::fill_n(softmax.weight_sum, columns, T(0));
    std::fill_n(totals, result_size * columns, T(0));
    std::fill_n(scratch.scores, kKeysPerBlock * columns, T(0));
    static const auto advance_narrow = vectorized<advance_softmax<T, kLanes>>();
    static const auto advance_wide = widest<advance_softmax<T, 2 * kLanes>>();

    // Blocks are counted from the first key that any query of the head sees, so that padding before
    // that key changes no bit. If it is key 3, blocks start at 3, 67, 131 and so on, and a tile
    // whose first seen key is 70 starts at 67.
    const int64_t first_key =
        seen_by_any.first -
        (seen_by_any.first - masks_.first_key(batch, first_head)) % kKeysPerBlock;
    const int64_t key_head = first_head / call_.group_size;
    for (int64_t key = first_key; key < seen_by_any.end; key += kKeysPerBlock) {
      const int64_t keys = std::min(kKeysPerBlock, seen_by_any.end - key);
      const bool is_unmasked = seen_by_all.covers_unmasked(key, keys);
      if (!is_unmasked) {
        bool is_seen = false;
        std::fill_n(scratch.mask_terms, keys * columns, kHiddenScore<T>);
        for (int64_t i = 0; i < count; ++i)
          is_seen |= masks_.write_mask_terms(batch, first_head, query_of(i), key, keys,
                                             scratch.mask_terms + i, columns);
        if (!is_seen) continue;
      }
      const View k =
          widened(rows_of(kKey, batch, key_head, key), keys, call_.head_size, scratch.staged[0]);
      const View v =
          widened(rows_of(kValue, batch, key_head, key), keys, call_.value_size, scratch.staged[1]);
      const View scores = tile_matrix(scratch.scores);
      multiply_used_columns(k, tile_matrix(queries), scores, keys, count, call_.head_size,
                            /*accumulate=*/false, scratch.spare);
      T* const weight_grads = call_.backward ? scratch.weight_grads : nullptr;
      if (weight_grads)
        multiply<T>(v, tile_matrix(grads), tile_matrix(weight_grads), keys, columns,
                    call_.value_size, /*accumulate=*/false);
      const T* const mask_terms = is_unmasked ? nullptr : scratch.mask_terms;
      const KeyBlock<T> block{scratch.scores, mask_terms,  weight_grads, deltas,        totals,
                              keys,           result_size, columns,      T(call_.scale)};
      (columns == kLanes ? advance_narrow : advance_wide)(block, &softmax);
      multiply_used_columns((call_.backward ? k : v).transposed(), scores, tile_matrix(totals),
                            result_size, count, keys, /*accumulate=*/true, scratch.spare);
    }

    for (int64_t i = 0; i < columns; ++i) inverse_sums[i] = softmax.inverse_sum(i);
    finish<T>(totals, result_size, columns, inverse_sums, call_.backward ? call_.scale : 1);
    store(call_.backward ? kQueryGrad : kOut, result_size, totals);
    for (int64_t i = 0; i < count && call_.backward; ++i)
      *statistics(batch, head_of(i), query_of(i)) = {softmax.shift(i), inverse_sums[i], deltas[i]};
  }

  // Computes the gradients of one tile of keys and values, which starts at `key`. It accumulates
  // over the query heads that share `key_head` in order, and over each head's queries in order.
  void run_key_tile(int64_t batch, int64_t key_head, int64_t key, Scratch<T> scratch) const {
    const int64_t keys = std::min(kTileSize, call_.keys - key), columns = padded_columns(keys);
    const int64_t head_size = call_.head_size, value_size = call_.value_size;
    for (T* part :
         {scratch.tile_inputs[0], scratch.tile_inputs[1], scratch.totals[0], scratch.totals[1]})
      std::fill_n(part, width_ * columns, T(0));
    const View k = view_of(scratch.tile_inputs[0], columns),
               v = view_of(scratch.tile_inputs[1], columns);
    const View key_total = view_of(scratch.totals[0], columns);
    const View value_total = view_of(scratch.totals[1], columns);
    const View weights = view_of(scratch.scores, columns);
    const View score_grads = view_of(scratch.weight_grads, columns);
    copy(rows_of(kKey, batch, key_head, key), k.transposed(), keys, head_size);
    copy(rows_of(kValue, batch, key_head, key), v.transposed(), keys, value_size);
    std::fill_n(scratch.mask_terms, kTileSize * columns, kHiddenScore<T>);
    static const auto rebuild = widest<rebuild_weights<T>>();

    for (int64_t head = key_head * call_.group_size; head < (key_head + 1) * call_.group_size;
         ++head) {
      for (int64_t query = 0; query < call_.queries; query += kTileSize) {
        const int64_t count = std::min(kTileSize, call_.queries - query);
        bool may_be_seen = false, is_seen = false;
        for (int64_t i = 0; i < count; ++i)
          may_be_seen |= masks_.span(batch, head, query + i).overlaps(key, keys);
        for (int64_t i = 0; i < count && may_be_seen; ++i)
          is_seen |= masks_.write_mask_terms(batch, head, query + i, key, keys,
                                             scratch.mask_terms + i * columns, /*stride=*/1);
        if (!is_seen) continue;
        const View q =
            widened(rows_of(kQuery, batch, head, query), count, head_size, scratch.staged[0]);
        const View grad =
            widened(rows_of(kGrad, batch, head, query), count, value_size, scratch.staged[1]);
        // These products give the unscaled scores and the gradient of the weights. `rebuild` then
        // overwrites them with the weights and the gradient of the scores.
        multiply<T>(q, k, weights, count, columns, head_size, /*accumulate=*/false);
        multiply<T>(grad, v, score_grads, count, columns, value_size, /*accumulate=*/false);
        rebuild(scratch.scores, scratch.weight_grads, scratch.mask_terms,
                statistics(batch, head, query), count, columns, call_.scale);
        multiply<T>(q.transposed(), score_grads, key_total, head_size, columns, count,
                    /*accumulate=*/true);
        multiply<T>(grad.transposed(), weights, value_total, value_size, columns, count,
                    /*accumulate=*/true);
      }
    }
    finish<T>(scratch.totals[0], head_size, columns, /*inverse_sums=*/nullptr, call_.scale);
    finish<T>(scratch.totals[1], value_size, columns, /*inverse_sums=*/nullptr, /*scale=*/1);
    copy(key_total.transposed(), rows_of(kKeyGrad, batch, key_head, key), keys, head_size);
    copy(value_total.transposed(), rows_of(kValueGrad, batch, key_head, key), keys, value_size);
  }

  const Attention& call_;
  void* const* buffers_;
  Masks masks_;
  // How many query heads share a tile. They must have the same keys and the same mask.
  int64_t packed_heads_;
  int64_t width_;  // The larger of the head size and the value size.
  Allocation<Statistics<T>> statistics_;
};

const char* run_attention(const AttentionParams& params, void* const* buffers, void* /*stream*/) {
  const Attention& call = params.attention;
  return call.element == Scalar::kF64 ? Passes<double>(call, buffers).run()
                                      : Passes<float>(call, buffers).run();
}

const RegisterLauncher launcher("attention", unpacking<AttentionParams, run_attention>);

}  // namespace
}  // namespace redux::cpu
