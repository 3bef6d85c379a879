// Attention on the CPU, forward and backward. docs/products.md gives the steps.
//
// Each thread takes one tile at a time. In the pass over the queries, a tile has up to 64 queries,
// and walks the blocks of keys with an online softmax. That gives the result or, backward, the
// queries' gradient. The backward then makes a pass over the keys, in which a tile has up to 64
// keys, and walks the queries in order to sum the gradients of the keys and the values.
//
// A tile's rows are held transposed, with one in each lane of a vector. The other side is broadcast
// an element at a time, so it is never transposed.
#include <utility>

#include "cpu/attention/softmax.h"
#include "cpu/groups/in_place.h"
#include "cpu/matrices/matrices.h"

namespace redux::cpu {
namespace {

// The launcher's buffers, in order. An absent mask is null, and the last four are only there
// backward.
enum Buffer { kQuery, kKey, kValue, kMask, kOut, kGrad, kQueryGrad, kKeyGrad, kValueGrad };

// Returns the lanes for a tile of `count` rows. A narrow vector is worth having only if it is the
// only one.
int64_t lanes_for(int64_t count) { return count <= kLanes ? kLanes : round_up(count, 2 * kLanes); }

// One thread's scratch memory, where no row of a tensor is longer than `width`.
template <class T>
struct Scratch {
  static int64_t size(int64_t width) { return kTileLanes * (4 * kKeysPerBlock + 8 * width); }

  Scratch(T* memory, int64_t width) {
    for (T** part : {&scores, &weight_grads, &added})
      *part = std::exchange(memory, memory + kKeysPerBlock * kTileLanes);
    for (T** part : {&held[0], &held[1], &totals[0], &totals[1], &staged[0], &staged[1], &spare})
      *part = std::exchange(memory, memory + kTileLanes * width);
  }

  T *scores, *weight_grads, *added;  // As in a KeyBlock (softmax.h).
  T* held[2];    // The tile's own rows: queries and the result's gradient, or keys and values.
  T* totals[2];  // The sums that become the tile's results.
  T* staged[2];  // The other side's rows, if they must be widened.
  T* spare;      // All the rest, for `multiply_lanes`.
};

// Returns the rows as T: where they lie, or else converted into `staged`.
template <class T>
View widened(View rows, int64_t count, int64_t size, T* staged) {
  if (rows.dtype == kDtype<T>) return rows;
  copy(rows, view_of(staged, size), count, size);
  return view_of(staged, size);
}

// As `multiply`, where only the first `count` lanes are in use. If they are very few, as in
// decoding, vectors run down the rows instead, which is worth a transposition of `left`.
template <class T>
void multiply_lanes(View left, View right, View sums, int64_t rows, int64_t count, int64_t depth,
                    bool accumulate, T* spare) {
  constexpr int64_t kFewLanes = 4;
  if (count > kFewLanes || rows % kLanes != 0) {
    return multiply<T>(left, right, sums, rows, lanes_for(count), depth, accumulate);
  }
  const View sums_transposed = view_of(spare, rows);
  const View left_transposed =
      left.row_stride == 1 ? left.transposed() : view_of(spare + count * rows, rows);
  if (left.row_stride != 1) copy(left.transposed(), left_transposed, depth, rows);
  if (accumulate) copy(sums.transposed(), sums_transposed, count, rows);
  multiply<T>(right.transposed(), left_transposed, sums_transposed, count, rows, depth, accumulate);
  copy(sums_transposed, sums.transposed(), count, rows);
}

// Multiplies each lane of the totals by its inverse sum, if there are any, and then by `scale`.
// Adding 0 drops the sign of a zero, which would show how many hidden keys were skipped.
template <class T>
void finish(T* totals, int64_t rows, int64_t lanes, const T* inverse_sums, T scale) {
  for (int64_t row = 0; row < rows; ++row, totals += lanes) {
    for (int64_t i = 0; i < lanes; ++i)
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

  // Returns null, or an error.
  const char* run() {
    if (!statistics_) return kOutOfHostMemory;
    if (const char* error = masks_.find_spans()) return error;
    const int64_t scratch_size = Scratch<T>::size(width_), work = width_ + 1;
    // A matrix is one sequence's pack of heads here, and its head of keys below.
    const int64_t packs = call_.heads / packed_heads_;
    const int64_t query_tiles = ceil_div(call_.queries * packed_heads_, kTileLanes);
    const auto query_task = [&](int64_t task, T* memory) {
      // The last tiles of a causal head are the longest, so they come first.
      const int64_t matrix = task / query_tiles, tile = query_tiles - 1 - task % query_tiles;
      run_query_tile(matrix / packs, matrix % packs * packed_heads_, tile, {memory, width_});
    };
    int64_t tasks = call_.batch * packs * query_tiles;
    const char* error = for_each_task<T>(tasks, call_.keys * work, scratch_size, query_task);
    if (error || !call_.backward) return error;

    const int64_t key_heads = call_.heads / call_.group_size;
    const int64_t key_tiles = ceil_div(call_.keys, kTileLanes);
    const auto key_task = [&](int64_t task, T* memory) {
      const int64_t matrix = task / key_tiles, first_key = task % key_tiles * kTileLanes;
      run_key_tile(matrix / key_heads, matrix % key_heads, first_key, {memory, width_});
    };
    tasks = call_.batch * key_heads * key_tiles;
    return for_each_task<T>(tasks, call_.queries * work, scratch_size, key_task);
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

  // Computes one tile of queries. Its rows go through the packed heads, and then on to the next
  // query.
  void run_query_tile(int64_t batch, int64_t first_head, int64_t tile, Scratch<T> scratch) const {
    const int64_t first_row = tile * kTileLanes;
    const int64_t count = std::min(kTileLanes, call_.queries * packed_heads_ - first_row);
    const int64_t lanes = lanes_for(count);
    const auto head_of = [&](int64_t lane) {
      return first_head + (first_row + lane) % packed_heads_;
    };
    const auto query_of = [&](int64_t lane) { return (first_row + lane) / packed_heads_; };
    const auto in_lanes = [&](T* data) { return view_of(data, lanes); };
    // These move the tile's rows to or from the lanes. The rows are not evenly spaced, so they are
    // gathered on the way.
    const View gathered = view_of(scratch.staged[0], width_);
    const auto load = [&](Buffer buffer, int64_t size, T* target) {
      for (int64_t i = 0; i < count; ++i)
        copy(rows_of(buffer, batch, head_of(i), query_of(i)), gathered.from(i, 0), 1, size);
      std::fill_n(scratch.staged[0] + count * width_, (lanes - count) * width_, T(0));
      copy(gathered, in_lanes(target).transposed(), lanes, size);
    };
    const auto store = [&](Buffer buffer, int64_t size, T* source) {
      copy(in_lanes(source).transposed(), gathered, lanes, size);
      for (int64_t i = 0; i < count; ++i)
        copy(gathered.from(i, 0), rows_of(buffer, batch, head_of(i), query_of(i)), 1, size);
    };

    T *queries = scratch.held[0], *grads = scratch.held[1], *totals = scratch.totals[0];
    T deltas[kTileLanes], inverse_sums[kTileLanes];
    load(kQuery, call_.head_size, queries);
    if (call_.backward) {
      load(kGrad, call_.value_size, grads);
      load(kOut, call_.value_size, totals);
      for (int64_t i = 0; i < call_.value_size * lanes; ++i) totals[i] *= grads[i];
      for (int64_t i = 0; i < lanes; ++i)
        deltas[i] = reduce_in_place<Add<T>>(totals + i, call_.value_size, lanes);
    }
    // The keys that any of the tile's queries sees, and those that all of them do.
    Span any{call_.keys, 0, false}, all{0, call_.keys, true};
    for (int64_t i = 0; i < count; ++i) {
      const Span span = masks_.span(batch, first_head, query_of(i));
      any = {std::min(any.first, span.first), std::max(any.end, span.end), false};
      all = {std::max(all.first, span.first), std::min(all.end, span.end),
             all.is_plain && span.is_plain};
    }
    const int64_t result_size = call_.backward ? call_.head_size : call_.value_size;
    OnlineSoftmax<T> softmax;
    std::fill_n(softmax.row_max, lanes, kHidden<T>), std::fill_n(softmax.row_sum, lanes, T(0));
    std::fill_n(totals, result_size * lanes, T(0));
    std::fill_n(scratch.scores, kKeysPerBlock * lanes, T(0));
    static const auto advance_narrow = vectorized<advance_softmax<T, kLanes>>();
    static const auto advance_wide = widest<advance_softmax<T, 2 * kLanes>>();

    // Blocks are counted from the head's first key, so that padding before it changes no bit.
    const int64_t first_key =
        any.first - (any.first - masks_.first_key(batch, first_head)) % kKeysPerBlock;
    const int64_t key_head = first_head / call_.group_size;
    for (int64_t key = first_key; key < any.end; key += kKeysPerBlock) {
      const int64_t keys = std::min(kKeysPerBlock, any.end - key);
      const bool is_plain = all.plainly_covers(key, keys);
      if (!is_plain) {
        bool is_seen = false;
        std::fill_n(scratch.added, keys * lanes, kHidden<T>);
        for (int64_t i = 0; i < count; ++i)
          is_seen |= masks_.write_added(batch, first_head, query_of(i), key, keys,
                                        scratch.added + i, lanes);
        if (!is_seen) continue;
      }
      const View k =
          widened(rows_of(kKey, batch, key_head, key), keys, call_.head_size, scratch.staged[0]);
      const View v =
          widened(rows_of(kValue, batch, key_head, key), keys, call_.value_size, scratch.staged[1]);
      const View scores = in_lanes(scratch.scores);
      multiply_lanes(k, in_lanes(queries), scores, keys, count, call_.head_size, false,
                     scratch.spare);
      T* const weight_grads = call_.backward ? scratch.weight_grads : nullptr;
      if (weight_grads)
        multiply<T>(v, in_lanes(grads), in_lanes(weight_grads), keys, lanes, call_.value_size,
                    false);
      const T* const added = is_plain ? nullptr : scratch.added;
      const KeyBlock<T> block{scratch.scores, added,       weight_grads, deltas,        totals,
                              keys,           result_size, lanes,        T(call_.scale)};
      (lanes == kLanes ? advance_narrow : advance_wide)(block, &softmax);
      multiply_lanes((call_.backward ? k : v).transposed(), scores, in_lanes(totals), result_size,
                     count, keys, true, scratch.spare);
    }

    for (int64_t i = 0; i < lanes; ++i) inverse_sums[i] = softmax.inverse_sum(i);
    finish<T>(totals, result_size, lanes, inverse_sums, call_.backward ? call_.scale : 1);
    store(call_.backward ? kQueryGrad : kOut, result_size, totals);
    for (int64_t i = 0; i < count && call_.backward; ++i)
      *statistics(batch, head_of(i), query_of(i)) = {softmax.shift(i), inverse_sums[i], deltas[i]};
  }

  // Computes the gradients of one head's keys and values from `key` on. It takes the heads of the
  // group in order, and each head's queries in order.
  void run_key_tile(int64_t batch, int64_t key_head, int64_t key, Scratch<T> scratch) const {
    const int64_t keys = std::min(kTileLanes, call_.keys - key), lanes = lanes_for(keys);
    const int64_t head_size = call_.head_size, value_size = call_.value_size;
    for (T* part : {scratch.held[0], scratch.held[1], scratch.totals[0], scratch.totals[1]})
      std::fill_n(part, width_ * lanes, T(0));
    const View k = view_of(scratch.held[0], lanes), v = view_of(scratch.held[1], lanes);
    const View key_total = view_of(scratch.totals[0], lanes);
    const View value_total = view_of(scratch.totals[1], lanes);
    const View weights = view_of(scratch.scores, lanes);
    const View score_grads = view_of(scratch.weight_grads, lanes);
    copy(rows_of(kKey, batch, key_head, key), k.transposed(), keys, head_size);
    copy(rows_of(kValue, batch, key_head, key), v.transposed(), keys, value_size);
    std::fill_n(scratch.added, kTileLanes * lanes, kHidden<T>);
    static const auto rebuild = widest<rebuild_weights<T>>();

    for (int64_t head = key_head * call_.group_size; head < (key_head + 1) * call_.group_size;
         ++head) {
      for (int64_t query = 0; query < call_.queries; query += kTileLanes) {
        const int64_t count = std::min(kTileLanes, call_.queries - query);
        bool may_be_seen = false, is_seen = false;
        for (int64_t i = 0; i < count; ++i)
          may_be_seen |= masks_.span(batch, head, query + i).overlaps(key, keys);
        for (int64_t i = 0; i < count && may_be_seen; ++i)
          is_seen |=
              masks_.write_added(batch, head, query + i, key, keys, scratch.added + i * lanes, 1);
        if (!is_seen) continue;
        const View q =
            widened(rows_of(kQuery, batch, head, query), count, head_size, scratch.staged[0]);
        const View grad =
            widened(rows_of(kGrad, batch, head, query), count, value_size, scratch.staged[1]);
        // `rebuild` turns these two products into what their names say.
        multiply<T>(q, k, weights, count, lanes, head_size, false);
        multiply<T>(grad, v, score_grads, count, lanes, value_size, false);
        rebuild(scratch.scores, scratch.weight_grads, scratch.added, statistics(batch, head, query),
                count, lanes, call_.scale);
        multiply<T>(q.transposed(), score_grads, key_total, head_size, lanes, count, true);
        multiply<T>(grad.transposed(), weights, value_total, value_size, lanes, count, true);
      }
    }
    finish<T>(scratch.totals[0], head_size, lanes, nullptr, call_.scale);
    finish<T>(scratch.totals[1], value_size, lanes, nullptr, 1);
    copy(key_total.transposed(), rows_of(kKeyGrad, batch, key_head, key), keys, head_size);
    copy(value_total.transposed(), rows_of(kValueGrad, batch, key_head, key), keys, value_size);
  }

  const Attention& call_;
  void* const* buffers_;
  Masks masks_;
  int64_t packed_heads_;  // The heads that share a tile of queries, with the same keys and mask.
  int64_t width_;         // The longer of a key and a value.
  Allocation<Statistics<T>> statistics_;
};

const char* run_attention(const AttentionParams& params, void* const* buffers, void*) {
  const Attention& call = params.attention;
  return call.element == Scalar::kF64 ? Passes<double>(call, buffers).run()
                                      : Passes<float>(call, buffers).run();
}

const RegisterLauncher launcher("attention", unpacking<AttentionParams, run_attention>);

}  // namespace
}  // namespace redux::cpu
