// Attention on the CPU. A task holds a tile of queries, or backward of keys, one to a lane. The
// other side is broadcast an element at a time, so it is never transposed.
#include "cpu/attention/softmax.h"
#include "cpu/matrices/matrices.h"

namespace redux::cpu {
namespace {

constexpr int64_t kTile = kKeyBlock, kFewLanes = 4;

// A narrow vector is worth having only when it is the only one.
int64_t lanes_for(int64_t count) { return count <= kLanes ? kLanes : round_up(count, 2 * kLanes); }

enum Place { kQuery, kKey, kValue, kMask, kOut, kGrad, kQueryGrad, kKeyGrad, kValueGrad };

template <class T>
class Passes {
 public:
  Passes(const Attention& a, void* const* buffers)
      : a_(a),
        buffers_(buffers),
        masks_(a, a.masking == Mask::kNone ? nullptr : buffers[kMask]),
        packed_(a.mask.head ? 1 : a.group),
        widest_(std::max(a.head_size, a.value_size)),
        statistics_(allocate<Statistics<T>>(a.backward * a.batch * a.heads * a.queries)) {}

  const char* run() {
    if (!statistics_) return kOutOfHostMemory;
    if (const char* error = masks_.scan()) return error;
    const int64_t room = 4 * kTile * kTile + 8 * kTile * widest_, work = widest_ + 1;
    const int64_t down = ceil_div(a_.queries * packed_, kTile), groups = a_.heads / packed_;
    const char* error = for_each_task<T>(
        a_.batch * groups * down, a_.keys * work, room, [&](int64_t task, T* room) {
          // The last tiles of a causal head are the longest, so they come first.
          const int64_t matrix = task / down, tile = down - 1 - task % down;
          query_tile(matrix / groups, matrix % groups * packed_, tile * kTile, carve(room));
        });
    if (error || !a_.backward) return error;
    const int64_t across = ceil_div(a_.keys, kTile), key_heads = a_.heads / a_.group;
    return for_each_task<T>(
        a_.batch * key_heads * across, a_.queries * work, room, [&](int64_t task, T* room) {
          const int64_t matrix = task / across;
          key_tile(matrix / key_heads, matrix % key_heads, task % across * kTile, carve(room));
        });
  }

 private:
  struct Room {
    T *scores, *factors, *added, *held[2], *sums[2], *staged[2], *spare;
  };

  Room carve(T* room) const {
    const auto square = [&](int i) { return room + i * kTile * kTile; };
    const auto tall = [&](int i) { return square(3) + i * kTile * widest_; };
    return {square(0),          square(1),          square(2), {tall(0), tall(1)},
            {tall(2), tall(3)}, {tall(4), tall(5)}, tall(6)};
  }

  View rows_of(Place place, const Strides& strides, int64_t batch, int64_t head,
               int64_t row) const {
    const View all{buffers_[place], a_.element, strides.row, 1};
    return all.moved(batch * strides.batch + head * strides.head + row * strides.row);
  }

  Statistics<T>* statistics(int64_t batch, int64_t head, int64_t query) const {
    return &statistics_[(batch * a_.heads + head) * a_.queries + query];
  }

  static View widened(View rows, int64_t count, int64_t size, T* room) {
    if (rows.dtype == kDtype<T>) return rows;
    copy(rows, view_of(room, size), count, size);
    return view_of(room, size);
  }

  // `multiply`, where only the first `count` lanes are in use. If they are very few, vectors run
  // down the rows instead, which is worth a transposition of `left`.
  static void multiply_lanes(View left, View right, View sums, int64_t rows, int64_t count,
                             int64_t depth, bool carry, T* room) {
    if (count > kFewLanes || rows % kLanes != 0) {
      return multiply<T>(left, right, sums, rows, lanes_for(count), depth, carry);
    }
    const View across = view_of(room, rows), packed = view_of(room + count * rows, rows);
    if (left.row_stride != 1) copy(left.transposed(), packed, depth, rows);
    if (carry) copy(sums.transposed(), across, count, rows);
    multiply<T>(right.transposed(), left.row_stride == 1 ? left.transposed() : packed, across,
                count, rows, depth, carry);
    copy(across, sums.transposed(), count, rows);
  }

  // Adding 0 drops the sign of a zero, which would show how many hidden keys were skipped.
  static void finish(T* sums, int64_t size, int64_t lanes, const T* shares, T scale) {
    for (int64_t row = 0; row < size; ++row, sums += lanes) {
      for (int64_t i = 0; i < lanes; ++i)
        sums[i] = (shares ? sums[i] * shares[i] : sums[i]) * scale + 0;
    }
  }

  // In the fixed order. It overwrites the terms, which lie `step` apart.
  static T sum_of(T* terms, int64_t count, int64_t step) {
    T total = 0;
    for (int64_t first = 0; first < count; first += kChunk) {
      const int64_t end = std::min(first + kChunk, count);
      for (int64_t gap = 1; first + gap < end; gap *= 2) {
        for (int64_t i = first; i + gap < end; i += 2 * gap)
          terms[i * step] += terms[(i + gap) * step];
      }
      total += terms[first * step];
    }
    return total;
  }

  // Lane i is query (first + i) / packed of head + (first + i) % packed.
  void query_tile(int64_t batch, int64_t head, int64_t first, const Room& room) const {
    const int64_t count = std::min(kTile, a_.queries * packed_ - first), lanes = lanes_for(count);
    const auto head_of = [&](int64_t lane) { return head + (first + lane) % packed_; };
    const auto query_of = [&](int64_t lane) { return (first + lane) / packed_; };
    // Moves the tile's rows, which first become rows of the room, to or from the lanes.
    const View rows = view_of(room.staged[0], widest_);
    const auto load = [&](Place place, const Strides& strides, int64_t size, T* to) {
      for (int64_t i = 0; i < count; ++i) {
        copy(rows_of(place, strides, batch, head_of(i), query_of(i)), rows.from(i, 0), 1, size);
      }
      std::fill_n(room.staged[0] + count * widest_, (lanes - count) * widest_, T(0));
      copy(rows, view_of(to, lanes).transposed(), lanes, size);
    };
    const auto store = [&](Place place, const Strides& strides, int64_t size, T* from) {
      copy(view_of(from, lanes).transposed(), rows, lanes, size);
      for (int64_t i = 0; i < count; ++i) {
        copy(rows.from(i, 0), rows_of(place, strides, batch, head_of(i), query_of(i)), 1, size);
      }
    };

    T offsets[kTile], shares[kTile], *const sums = room.sums[0];
    load(kQuery, a_.query, a_.head_size, room.held[0]);
    if (a_.backward) {
      load(kGrad, a_.grad, a_.value_size, room.held[1]);
      load(kOut, a_.out, a_.value_size, sums);
      for (int64_t at = 0; at < a_.value_size * lanes; ++at) sums[at] *= room.held[1][at];
      for (int64_t i = 0; i < lanes; ++i) offsets[i] = sum_of(sums + i, a_.value_size, lanes);
    }
    Span any{a_.keys, 0, false}, all{0, a_.keys, true};
    for (int64_t i = 0; i < count; ++i) {
      const Span span = masks_.span(batch, head, query_of(i));
      any = {std::min(any.first, span.first), std::max(any.end, span.end), false};
      all = {std::max(all.first, span.first), std::min(all.end, span.end), all.plain && span.plain};
    }
    const int64_t size = a_.backward ? a_.head_size : a_.value_size;
    Softmaxes<T> softmaxes;
    std::fill_n(softmaxes.top, lanes, kHidden<T>), std::fill_n(softmaxes.total, lanes, T(0));
    std::fill_n(sums, size * lanes, T(0)), std::fill_n(room.scores, kKeyBlock * lanes, T(0));
    static const auto narrow = vectorized<advance<T, kLanes>>(),
                      wide = widest<advance<T, 2 * kLanes>>();

    const int64_t start = masks_.start(batch, head), key_head = head / a_.group;
    for (int64_t key = any.first - (any.first - start) % kKeyBlock; key < any.end;
         key += kKeyBlock) {
      const int64_t keys = std::min(kKeyBlock, any.end - key);
      const bool plain = all.covers(key, key + keys);
      bool seen = plain;
      if (!plain) std::fill_n(room.added, keys * lanes, kHidden<T>);
      for (int64_t i = 0; i < count && !plain; ++i) {
        seen |= masks_.write_added(batch, head, query_of(i), key, keys, room.added + i, lanes);
      }
      if (!seen) continue;
      const View k =
          widened(rows_of(kKey, a_.key, batch, key_head, key), keys, a_.head_size, room.staged[0]);
      const View v = widened(rows_of(kValue, a_.value, batch, key_head, key), keys, a_.value_size,
                             room.staged[1]);
      const View scores = view_of(room.scores, lanes), factors = view_of(room.factors, lanes);
      multiply_lanes(k, view_of(room.held[0], lanes), scores, keys, count, a_.head_size, false,
                     room.spare);
      if (a_.backward)
        multiply<T>(v, view_of(room.held[1], lanes), factors, keys, lanes, a_.value_size, false);
      const KeyBlock<T> block{room.scores,
                              plain ? nullptr : room.added,
                              a_.backward ? room.factors : nullptr,
                              offsets,
                              sums,
                              keys,
                              size,
                              lanes,
                              T(a_.scale)};
      (lanes == kLanes ? narrow : wide)(block, &softmaxes);
      multiply_lanes((a_.backward ? k : v).transposed(), scores, view_of(sums, lanes), size, count,
                     keys, true, room.spare);
    }

    for (int64_t i = 0; i < lanes; ++i) shares[i] = softmaxes.share(i);
    finish(sums, size, lanes, shares, a_.backward ? a_.scale : 1);
    if (!a_.backward) return store(kOut, a_.out, size, sums);
    store(kQueryGrad, a_.query_grad, size, sums);
    for (int64_t i = 0; i < count; ++i) {
      *statistics(batch, head_of(i), query_of(i)) = {softmaxes.shift(i), shares[i], offsets[i]};
    }
  }

  void key_tile(int64_t batch, int64_t key_head, int64_t key, const Room& room) const {
    const int64_t keys = std::min(kTile, a_.keys - key), lanes = lanes_for(keys);
    const auto in_lanes = [&](T* data) { return view_of(data, lanes); };
    for (T* each : {room.held[0], room.held[1], room.sums[0], room.sums[1]}) {
      std::fill_n(each, widest_ * lanes, T(0));
    }
    copy(rows_of(kKey, a_.key, batch, key_head, key), in_lanes(room.held[0]).transposed(), keys,
         a_.head_size);
    copy(rows_of(kValue, a_.value, batch, key_head, key), in_lanes(room.held[1]).transposed(), keys,
         a_.value_size);
    std::fill_n(room.added, kTile * lanes, kHidden<T>);
    static const auto weigh_block = widest<weigh<T>>();

    for (int64_t head = key_head * a_.group; head < (key_head + 1) * a_.group; ++head) {
      for (int64_t query = 0; query < a_.queries; query += kTile) {
        const int64_t count = std::min(kTile, a_.queries - query);
        bool near = false, seen = false;
        for (int64_t i = 0; i < count; ++i)
          near |= masks_.span(batch, head, query + i).meets(key, key + keys);
        for (int64_t i = 0; i < count && near; ++i) {
          seen |= masks_.write_added(batch, head, query + i, key, keys, room.added + i * lanes, 1);
        }
        if (!seen) continue;
        const View q = widened(rows_of(kQuery, a_.query, batch, head, query), count, a_.head_size,
                               room.staged[0]);
        const View g = widened(rows_of(kGrad, a_.grad, batch, head, query), count, a_.value_size,
                               room.staged[1]);
        const View scores = in_lanes(room.scores), factors = in_lanes(room.factors);
        multiply<T>(q, in_lanes(room.held[0]), scores, count, lanes, a_.head_size, false);
        multiply<T>(g, in_lanes(room.held[1]), factors, count, lanes, a_.value_size, false);
        weigh_block(room.scores, room.factors, room.added, statistics(batch, head, query), count,
                    lanes, a_.scale);
        multiply<T>(q.transposed(), factors, in_lanes(room.sums[0]), a_.head_size, lanes, count,
                    true);
        multiply<T>(g.transposed(), scores, in_lanes(room.sums[1]), a_.value_size, lanes, count,
                    true);
      }
    }
    finish(room.sums[0], a_.head_size, lanes, nullptr, a_.scale);
    finish(room.sums[1], a_.value_size, lanes, nullptr, 1);
    copy(in_lanes(room.sums[0]).transposed(), rows_of(kKeyGrad, a_.key_grad, batch, key_head, key),
         keys, a_.head_size);
    copy(in_lanes(room.sums[1]).transposed(),
         rows_of(kValueGrad, a_.value_grad, batch, key_head, key), keys, a_.value_size);
  }

  const Attention& a_;
  void* const* buffers_;
  Masks masks_;
  int64_t packed_, widest_;
  decltype(allocate<Statistics<T>>(0)) statistics_;
};

const char* run_attention(const AttentionParams& params, void* const* buffers, void*) {
  const Attention& a = params.attention;
  return a.element == Scalar::kF64 ? Passes<double>(a, buffers).run()
                                   : Passes<float>(a, buffers).run();
}

const RegisterLauncher launcher("attention", unpacking<AttentionParams, run_attention>);

}  // namespace
}  // namespace redux::cpu
