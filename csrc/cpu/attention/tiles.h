// How attention's work is cut into tiles, and how threads share them.
//
// A tile is a set of queries that use the same keys, so that each key is staged once for all of
// them. Its matrices have one row for each query. The queries need not have the same first key,
// although each counts its blocks from its own: a product of a query and a key does not depend on
// that count, and `accumulate_with_pauses` lets each row act at keys of its own.
#pragma once

#include <tuple>

#include "cpu/attention/staging.h"

namespace redux::cpu {

// The greatest number of queries in a tile.
constexpr int64_t kTileRows = 96;

// Names a tile. The rows of a sequence's key head go through the heads of its group first. With two
// heads in a group, they are (query 0, head 0), (query 0, head 1), (query 1, head 0), and so on.
struct Tile {
  const Sequence* sequence;
  int64_t key_head;
  Range rows;

  // Estimates the tile's time, in units of one query and one key. Staging a key costs as much as
  // using it for about eight queries.
  int64_t cost() const { return (rows.size() + 8) * (sequence->keys + 1); }
};

// Returns all the tiles of a call. The last ones of a causal head take longest, so they come first.
inline std::vector<Tile> tiles_of(const Call& call) {
  std::vector<Tile> tiles;
  for (const Sequence& sequence : call.all_sequences) {
    const Range rows{0, sequence.queries * call.group_size};
    for (int64_t key_head = 0; key_head < call.key_heads(); ++key_head) {
      for (int64_t tile = ceil_div(rows.end, kTileRows) - 1; tile >= 0; --tile) {
        tiles.push_back({&sequence, key_head, rows.part(tile * kTileRows, kTileRows)});
      }
    }
  }
  return tiles;
}

// Returns the number of rows in the largest tile.
inline int64_t most_rows(const std::vector<Tile>& tiles) {
  int64_t rows = 0;
  for (const Tile& tile : tiles) rows = std::max(rows, tile.rows.size());
  return rows;
}

// Returns the sum of the tiles' costs. It is a double, since it could overflow an integer.
inline double total_cost(const std::vector<Tile>& tiles) {
  double cost = 0;
  for (const Tile& tile : tiles) cost += tile.cost();
  return cost;
}

// The queries of one tile, sorted by their spans, so that those which see a key are neighbours.
template <class T>
class TileQueries {
 public:
  TileQueries(const Call& call, const VisibleKeys<T>& visible) : call_(call), visible_(visible) {}

  void select(const Tile& tile) {
    sequence_ = tile.sequence;
    count_ = tile.rows.size();
    for (int64_t i = 0, row = tile.rows.first; i < count_; ++i, ++row) {
      const int64_t head = tile.key_head * call_.group_size + row % call_.group_size;
      queries_[i] = visible_.query(*sequence_, head, row / call_.group_size);
    }
    const auto comes_before = [](const Query& a, const Query& b) {
      return std::tie(a.span.first, a.span.end) < std::tie(b.span.first, b.span.end);
    };
    if (!std::is_sorted(queries_, queries_ + count_, comes_before)) {
      std::sort(queries_, queries_ + count_, comes_before);
    }
  }

  const Sequence& sequence() const { return *sequence_; }
  int64_t count() const { return count_; }
  const Query* data() const { return queries_; }
  const Query& operator[](int64_t row) const { return queries_[row]; }

  // Copies each query's row of a tensor into a matrix.
  void stage(void* data, const Strides& strides, Matrix<T>& target) const {
    const void* addresses[kTileRows];
    for (int64_t row = 0; row < count_; ++row) {
      const Query& query = queries_[row];
      addresses[row] =
          call_.query_rows(data, strides, *sequence_, query.head).address_of(query.index);
    }
    stage_rows(addresses, call_.element, count_, target);
  }

  // Writes `values * factor` to one query's row of a tensor, as `store_scaled` does.
  void store(int64_t row, T* values, int64_t size, T factor, void* data,
             const Strides& strides) const {
    const Query& query = queries_[row];
    const Rows target = call_.query_rows(data, strides, *sequence_, query.head);
    store_scaled(values, size, factor, target, query.index);
  }

 private:
  const Call& call_;
  const VisibleKeys<T>& visible_;
  const Sequence* sequence_ = nullptr;
  int64_t count_ = 0;
  Query queries_[kTileRows];
};

// In `accumulate_with_pauses`, this marks a row that does not pause.
constexpr int64_t kNoPause = kKeysPerBlock;

// Computes `totals += weights @ block` for some rows, where `block` has a row for each of `keys`
// keys. Each row of `totals` may pause once: `on_pause(row)` is called after the keys before
// `pauses[row]` have been added to it, and before the others are.
//
// Rows with no pause make one large product. The others are taken in strips as high as a register
// tile of `multiply`, and a strip's product is cut at each of its pauses.
template <class T, class OnPause>
void accumulate_with_pauses(View weights, const Matrix<T>& block, int64_t keys, Matrix<T>& totals,
                            Range rows, int64_t* pauses, OnPause on_pause) {
  constexpr int64_t kStripRows = 6;
  const auto add = [&](Range some_rows, Range some_keys) {
    if (some_rows.is_empty() || some_keys.is_empty()) return;
    multiply<T>(weights.from(some_rows.first, some_keys.first), block.from(some_keys.first),
                totals.from(some_rows.first), some_rows.size(), totals.padded_columns,
                some_keys.size(), /*accumulate=*/true);
  };
  // Takes the pauses that some rows have at `key`, and returns the key of their next pause.
  const auto pause_at = [&](Range some_rows, int64_t key) {
    int64_t next = keys;
    for (int64_t row = some_rows.first; row < some_rows.end; ++row) {
      if (pauses[row] == key) on_pause(row);
      if (pauses[row] > key) next = std::min(next, pauses[row]);
    }
    return next;
  };

  int64_t first_waiting_row = rows.first;
  for (int64_t row = rows.first; row < rows.end; row += kStripRows) {
    const Range strip = rows.part(row, kStripRows);
    Range between_pauses{0, pause_at(strip, 0)};
    if (between_pauses.end == keys) continue;
    add({first_waiting_row, row}, {0, keys});
    first_waiting_row = strip.end;
    while (between_pauses.end < keys) {
      add(strip, between_pauses);
      between_pauses = {between_pauses.end, pause_at(strip, between_pauses.end)};
    }
    add(strip, between_pauses);
  }
  add({first_waiting_row, rows.end}, {0, keys});
}

// Calls `work(worker, task)` for each task in [0, count), on whichever thread is free. Each thread
// has a worker of its own, from `make_worker()`, which holds its temporary memory. `cost` is that
// of all tasks, in the units of `Tile::cost`. Returns null, or an error message.
template <class MakeWorker, class Work>
const char* share_tasks(int64_t count, double cost, MakeWorker make_worker, Work work) {
  if (count == 0) return nullptr;
  // One unit of cost takes about as long as 16 elements of a simple loop.
  const int64_t elements_per_task = std::clamp(16 * cost / count, 1.0, 1e9);
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
  const char* error = parallel_for(count, elements_per_task, [&](int64_t, int64_t) {
    try {
      auto worker = make_worker();
      for (int64_t task = next++; task < count; task = next++) work(worker, task);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  return out_of_memory ? kOutOfHostMemory : error;
}

}  // namespace redux::cpu
