// Attention's forward pass on the CPU.
//
// A thread takes a tile of queries (tiles.h) through one split at a time, in three steps:
//
//   1. It multiplies the queries by the keys, for the whole split.
//   2. It turns each query's row of products into weights (softmax.h).
//   3. It multiplies the weights by the values.
//
// Step 2 counts blocks from each query's own first key. Steps 1 and 3 take the keys in "panels" of
// kKeysPerBlock, which all rows share. Under a sliding window, for example:
//
//   panels    |       |       |       |
//   query 0   [ block ][ block ][ ]
//   query 1    [ block ][ block ][ ]
//   query 2     [ block ][ block ][ ]
//
// In step 3, a row's weights are zero outside its own keys, and it pauses to be rescaled where one
// of its blocks starts.
#include "cpu/attention/softmax.h"
#include "cpu/attention/tiles.h"

namespace redux::cpu {
namespace {

// Rows share their panels only if their first keys are at most this far apart.
constexpr int64_t kWidestStagger = 512;
constexpr int64_t kMostPanels = (kWidestStagger + kKeysPerSplit) / kKeysPerBlock;

// For each row of a tile, the softmax and the weighted sum of the values, over some of its keys.
template <class T>
struct States {
  States(int64_t rows, int64_t value_size) : softmaxes(rows), totals(rows, value_size) {}

  void clear(Range rows) {
    std::fill_n(softmaxes.begin() + rows.first, rows.size(), Softmax<T>{});
    totals.clear(rows);
  }

  std::vector<Softmax<T>> softmaxes;
  Matrix<T> totals;
};

// The keys that some rows use in one split, cut into panels.
struct Panels {
  Range keys{};
  Range rows[kMostPanels] = {};  // For each panel, a range that has all the rows which need it.

  int64_t count() const { return ceil_div(keys.size(), kKeysPerBlock); }
  int64_t panel_of(int64_t key) const { return (key - keys.first) / kKeysPerBlock; }
  Range keys_of(int64_t panel) const {
    return keys.part(keys.first + panel * kKeysPerBlock, kKeysPerBlock);
  }
};

// Returns the number of splits of the longest span among some rows.
template <class T>
int64_t count_splits(const TileQueries<T>& queries, Range rows) {
  int64_t longest = 0;
  for (int64_t row = rows.first; row < rows.end; ++row) {
    longest = std::max(longest, queries[row].span.size());
  }
  return ceil_div(longest, kKeysPerSplit);
}

// Multiplies a row by a factor.
template <class T>
REDUX_INLINE void scale_row(T* values, int64_t count, T factor) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

// Returns whether a row has no NaN or infinity, which are the values for which x - x is not 0.
template <class T>
bool are_all_finite(const T* values, int64_t count) {
  int others = 0;
  REDUX_UNROLL
  for (int64_t i = 0; i < count; ++i) others += values[i] - values[i] != 0;
  return others == 0;
}

// Computes tiles on one thread, and holds that thread's temporary memory.
template <class T>
class ForwardWorker {
 public:
  // No tile may have more than `rows` rows.
  ForwardWorker(const Call& call, const VisibleKeys<T>& visible, int64_t rows)
      : call_(call),
        visible_(visible),
        scoring_(call.weighting),
        queries_(call, visible),
        staged_queries_(rows, call.head_size),
        staged_keys_(call.head_size, kKeysPerBlock),
        staged_values_(kKeysPerBlock, call.value_size),
        // A row's last block may reach past the last panel.
        weights_(rows,
                 std::min(call.sequences.most_keys, kMostPanels * kKeysPerBlock) + kKeysPerBlock),
        split_states_(rows, call.value_size),
        merged_(rows, call.value_size) {}

  // Computes a whole tile, and writes its results.
  void run_tile(const Tile& tile) {
    compute_and_merge(start(tile));
    finish();
  }

  // Computes one split of a tile, for `merge_tile`.
  void run_split(const Tile& tile, int64_t split, States<T>& states) {
    compute_split(start(tile), split, states);
  }

  // Merges the states that `run_split` has left for each split of a tile, and writes its results.
  void merge_tile(const Tile& tile, const std::vector<States<T>>& states) {
    const Range rows = start(tile);
    merged_.clear(rows);
    for (const States<T>& of_split : states) merge(rows, of_split);
    finish();
  }

 private:
  // Makes this the current tile, and returns all its rows.
  Range start(const Tile& tile) {
    key_head_ = tile.key_head;
    queries_.select(tile);
    queries_.stage(call_.buffers.query, call_.query, staged_queries_);
    return {0, queries_.count()};
  }

  // Leaves in `merged_` the states of some rows over all their keys.
  void compute_and_merge(Range rows) {
    compute_split(rows, 0, merged_);  // Merging it into an empty state would change no bit.
    for (int64_t split = 1, splits = count_splits(queries_, rows); split < splits; ++split) {
      compute_split(rows, split, split_states_);
      merge(rows, split_states_);
    }
  }

  void merge(Range rows, const States<T>& later) {
    for (int64_t row = rows.first; row < rows.end; ++row) {
      merge_states_(&merged_.softmaxes[row], merged_.totals[row], later.softmaxes[row],
                    later.totals[row], call_.value_size);
    }
  }

  // Computes the states of some rows over their splits of this number.
  void compute_split(Range rows, int64_t split, States<T>& states) {
    states.clear(rows);
    for (Range sharing{rows.first, rows.first}; sharing.end < rows.end;) {
      sharing.first = sharing.end;
      const int64_t last_start = queries_[sharing.first].span.first + kWidestStagger;
      while (sharing.end < rows.end && queries_[sharing.end].span.first <= last_start)
        ++sharing.end;
      const Panels panels = find_panels(sharing, split);
      if (panels.keys.is_empty()) continue;
      multiply_by_keys(panels);
      for (int64_t row = sharing.first; row < sharing.end; ++row) {
        weigh(row, panels, states.softmaxes[row]);
      }
      multiply_by_values(panels, states.totals);
    }
  }

  // Finds each row's keys in its split of this number, and the blocks in which it sees any. Returns
  // the panels that those blocks need.
  Panels find_panels(Range rows, int64_t split) {
    Panels panels;
    for (int64_t row = rows.first; row < rows.end; ++row) {
      const Span& span = queries_[row].span;
      splits_[row].keys = span.part(span.first + split * kKeysPerSplit, kKeysPerSplit);
      panels.keys.include(splits_[row].keys);
    }
    for (int64_t row = rows.first; row < rows.end; ++row) {
      Split<T>& own = splits_[row];
      own.seen_blocks.reset();
      for (int64_t block = 0; block * kKeysPerBlock < own.keys.size(); ++block) {
        const Range keys = own.keys.part(own.keys.first + block * kKeysPerBlock, kKeysPerBlock);
        if (!visible_.sees_any(queries_.sequence(), queries_[row], keys)) continue;
        own.seen_blocks[block] = true;
        panels.rows[panels.panel_of(keys.first)].include({row, row + 1});
        panels.rows[panels.panel_of(keys.end - 1)].include({row, row + 1});
      }
    }
    return panels;
  }

  // Step 1: puts the products of the queries and the keys in `weights_`.
  void multiply_by_keys(const Panels& panels) {
    const Rows source =
        call_.key_rows(call_.buffers.key, call_.key, queries_.sequence(), key_head_);
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      const Range rows = panels.rows[panel], keys = panels.keys_of(panel);
      if (rows.is_empty()) continue;
      stage_block_transposed(source, keys, panels.keys.end, call_.head_size, staged_keys_);
      multiply<T>(staged_queries_.from(rows.first), staged_keys_.from(0),
                  weights_.from(rows.first, panel * kKeysPerBlock), rows.size(),
                  round_up(keys.size(), kLanes), call_.head_size, /*accumulate=*/false);
    }
  }

  // Step 2: turns one row of `weights_` from products into weights.
  void weigh(int64_t row, const Panels& panels, Softmax<T>& softmax) {
    const Query& query = queries_[row];
    Split<T>& own = splits_[row];
    T* const all_weights = weights_[row];
    if (own.keys.is_empty()) {
      std::fill_n(all_weights, panels.keys.size(), T(0));
      return;
    }
    T* const own_weights = all_weights + (own.keys.first - panels.keys.first);
    if (query.span.has_terms) visible_.read_terms(queries_.sequence(), query, own.keys, terms_);
    weigh_split_for<T>(own.keys.size())(scoring_, Dropout(call_, queries_.sequence(), query),
                                        query.span.has_terms ? terms_ : nullptr, own_weights, &own,
                                        &softmax);
    std::fill(all_weights, own_weights, T(0));
    std::fill(own_weights + own.keys.size(), all_weights + panels.keys.size(), T(0));
  }

  // Step 3: adds the weighted values to `totals`.
  void multiply_by_values(const Panels& panels, Matrix<T>& totals) {
    const Rows source =
        call_.key_rows(call_.buffers.value, call_.value, queries_.sequence(), key_head_);
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      const Range rows = panels.rows[panel], keys = panels.keys_of(panel);
      if (rows.is_empty()) continue;
      // At most one of a row's blocks starts in this panel. Most blocks do not raise the maximum,
      // so their rescale is 1 and needs no pause.
      int64_t pauses[kTileRows];
      T rescales[kTileRows];
      for (int64_t row = rows.first; row < rows.end; ++row) {
        const Split<T>& own = splits_[row];
        const int64_t block = panel - panels.panel_of(own.keys.first);
        const int64_t start = own.keys.first + block * kKeysPerBlock;
        rescales[row] = block >= 0 && start < own.keys.end ? own.rescales[block] : 1;
        pauses[row] = rescales[row] == 1 ? kNoPause : start - keys.first;
      }
      stage_block(source, keys, panels.keys.end, staged_values_);
      accumulate_with_pauses(
          weights_.from(0, panel * kKeysPerBlock), staged_values_, keys.size(), totals, rows,
          pauses, [&](int64_t row) { scale_row_(totals[row], call_.value_size, rescales[row]); });
    }
  }

  // Completes the states in `merged_`, and writes the tile's results and statistics.
  void finish() {
    const int64_t rows = queries_.count();
    for (int64_t row = 0; row < rows; ++row) {
      // A weight of 0 times a value that is not finite is NaN. That value may lie outside this
      // row's span, and have been read for another row. Alone, a row reads only its own span.
      if (rows > 1 && !are_all_finite(merged_.totals[row], call_.value_size)) {
        compute_and_merge({row, row + 1});
      }
      if (call_.buffers.sinks) {
        const Softmax<T> sink{T(call_.sink(queries_.sequence(), queries_[row].head)), 1};
        merge_states_(&merged_.softmaxes[row], merged_.totals[row], sink, nullptr,
                      call_.value_size);
      }
    }
    T inverse_sums[kTileRows], log_sum_exps[kTileRows];
    finish_softmaxes_(merged_.softmaxes.data(), rows, inverse_sums, log_sum_exps);
    for (int64_t row = 0; row < rows; ++row) {
      scale_row_(merged_.totals[row], call_.value_size, inverse_sums[row]);
      queries_.store(row, merged_.totals[row], call_.value_size, T(call_.weighting.dropout_factor),
                     call_.buffers.out, call_.out);
      const auto statistic = [&](Statistic which) -> T& {
        return Call::statistic<T>(call_.buffers.statistics, call_.statistics, queries_.sequence(),
                                  queries_[row].head, queries_[row].index, which);
      };
      statistic(kLogSumExp) = log_sum_exps[row];
      statistic(kShift) = shift_for(merged_.softmaxes[row].row_max) + 0;
      statistic(kInverseSum) = inverse_sums[row];
    }
  }

  const Call& call_;
  const VisibleKeys<T>& visible_;
  const Scoring<T> scoring_;
  decltype(&finish_softmaxes<T>) const finish_softmaxes_ = widest<finish_softmaxes<T>>();
  decltype(&merge_states<T>) const merge_states_ = widest<merge_states<T>>();
  decltype(&scale_row<T>) const scale_row_ = widest<scale_row<T>>();

  TileQueries<T> queries_;
  int64_t key_head_ = 0;
  Matrix<T> staged_queries_;
  Matrix<T> staged_keys_, staged_values_;  // One panel of each. The keys are transposed.
  Matrix<T> weights_;                      // It has a column for each key of the panels.
  Split<T> splits_[kTileRows];             // Each row's current split.
  T terms_[kKeysPerSplit];                 // One row's mask terms.
  States<T> split_states_, merged_;
};

// Divides a call's tiles into tasks. Most tiles are one task. A "spread" tile has a task for each
// of its splits, whose states are merged afterwards.
template <class T>
struct Schedule {
  struct SpreadTile {
    Tile tile;
    std::vector<States<T>> states;  // One for each split.
  };
  struct SplitTask {
    int64_t spread_tile, split;
  };

  // Spreads the tiles of two kinds. Each needs memory that is only linear in the length.
  //
  // - A tile that has much of the call's work would leave other threads idle. There can be only a
  //   few of these for each thread.
  // - In decoding, a sequence has one tile for each key head. If the heads of a key are neighbours
  //   in memory, it is faster to take all of them through one split before starting the next.
  Schedule(const Call& call, const VisibleKeys<T>& visible, const std::vector<Tile>& tiles) {
    constexpr int64_t kTasksPerThread = 4;
    const int64_t threads = thread_count();
    const double largest_cost = total_cost(tiles) / (kTasksPerThread * threads);
    const bool heads_are_neighbours = call.key_heads() > 1 && call.key.head < call.key.row;
    TileQueries<T> queries(call, visible);
    for (const Tile& tile : tiles) {
      const bool is_large = threads > 1 && tile.cost() > largest_cost;
      const bool is_decoding = tile.sequence->queries == 1;
      int64_t splits = 1;
      if (tile.sequence->keys > kKeysPerSplit &&
          (is_large || (is_decoding && heads_are_neighbours))) {
        queries.select(tile);
        splits = count_splits(queries, {0, queries.count()});
      }
      if (splits > 1) {
        spread(tile, splits, call.value_size);
      } else {
        whole_tiles.push_back(tile);
      }
    }
    const auto order_of = [&](const SplitTask& task) {
      return std::tuple(spread_tiles[task.spread_tile].tile.sequence, task.split, task.spread_tile);
    };
    std::sort(split_tasks.begin(), split_tasks.end(),
              [&](const SplitTask& a, const SplitTask& b) { return order_of(a) < order_of(b); });
  }

  void spread(const Tile& tile, int64_t splits, int64_t value_size) {
    const int64_t number = spread_tiles.size();
    spread_tiles.push_back({tile, {}});
    for (int64_t split = 0; split < splits; ++split) {
      spread_tiles.back().states.emplace_back(tile.rows.size(), value_size);
      split_tasks.push_back({number, split});
    }
  }

  std::vector<Tile> whole_tiles;
  std::vector<SpreadTile> spread_tiles;
  std::vector<SplitTask> split_tasks;
};

// Runs the forward pass with arithmetic in T, which is float or double.
template <class T>
const char* run_forward(const Call& call) {
  VisibleKeys<T> visible(call);
  if (const char* error = visible.find_spans()) return error;
  const std::vector<Tile> tiles = tiles_of(call);
  Schedule<T> schedule(call, visible, tiles);
  const int64_t rows = most_rows(tiles);
  const int64_t whole_tasks = schedule.whole_tiles.size(),
                split_tasks = schedule.split_tasks.size();

  const auto make_worker = [&] { return ForwardWorker<T>(call, visible, rows); };
  const auto compute = [&](ForwardWorker<T>& worker, int64_t task) {
    if (task < whole_tasks) return worker.run_tile(schedule.whole_tiles[task]);
    const auto [spread_tile, split] = schedule.split_tasks[task - whole_tasks];
    auto& [tile, states] = schedule.spread_tiles[spread_tile];
    worker.run_split(tile, split, states[split]);
  };
  const auto merge = [&](ForwardWorker<T>& worker, int64_t spread_tile) {
    const auto& [tile, states] = schedule.spread_tiles[spread_tile];
    worker.merge_tile(tile, states);
  };
  const char* error =
      share_tasks(whole_tasks + split_tasks, total_cost(tiles), make_worker, compute);
  if (error) return error;
  // Merging a row's state costs about as much as one of its keys.
  return share_tasks(schedule.spread_tiles.size(), split_tasks * rows, make_worker, merge);
}

}  // namespace

const char* attention_forward(const Call& call) {
  return call.element == Scalar::kF64 ? run_forward<double>(call) : run_forward<float>(call);
}

}  // namespace redux::cpu
