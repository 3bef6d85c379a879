// Attention's backward pass on the CPU. docs/attention.md gives the formulas.
//
// It makes two passes, so that no two threads add to one gradient. The first takes tiles of queries
// (tiles.h) through their keys, and sums the queries' gradients. The second takes blocks of keys
// through the queries, and sums the gradients of the keys and the values. Both rebuild the weights
// from the statistics of the forward pass.
#include "cpu/attention/tiles.h"
#include "cpu/attention/weighting.h"
#include "cpu/groups/in_place.h"

namespace redux::cpu {
namespace {

// A gradient's sum starts afresh after this many terms. Changing it would change the results' bits.
constexpr int64_t kTermsPerPiece = 256;

// What both passes need to know of one query.
template <class T>
struct QuerySummary {
  T shift, inverse_sum, delta;
  bool has_gradient;  // Whether the gradient of its result or of its log-sum-exp is not all zeros.
};

// What the threads share. The pass over the queries writes the summaries.
template <class T>
struct Backward {
  explicit Backward(const Call& call)
      : call(call),
        visible(call),
        summaries((call.sequences.is_packed ? 1 : call.sequences.number) * call.heads *
                  call.sequences.queries) {}

  // Returns a query's place in a contiguous tensor of the shape (batch, heads, queries).
  int64_t place_of(const Sequence& sequence, const Query& query) const {
    const int64_t matrix = sequence.batch * call.heads + query.head;
    return matrix * call.sequences.queries + sequence.first_query + query.index;
  }

  const Call& call;
  VisibleKeys<T> visible;
  std::vector<QuerySummary<T>> summaries;
};

// Rebuilds one query's weights for a block of keys, and computes the gradients of its scores. On
// entry, `weights` has each `query . key`, and `score_grads` has each `grad . value`.
template <class T>
REDUX_INLINE void differentiate_row(Scoring<T> scoring, Dropout dropout, T dropout_factor,
                                    QuerySummary<T> summary, int64_t first_key, const T* terms,
                                    T* weights, T* score_grads) {
  constexpr int kKeys = kKeysPerBlock;
  T tanhs[kKeys];
  scoring.template score_block<kKeys>(weights, terms, tanhs);
  for_each_in_block<kKeys>([&](int key) { score_grads[key] *= dropout_factor; });
  dropout.drop_in_block<kKeys>(score_grads, first_key);
  for_each_in_block<kKeys>([&](int key) {
    weights[key] = exp_of(weights[key] - summary.shift) * summary.inverse_sum;
    score_grads[key] = weights[key] * (score_grads[key] - summary.delta);
  });
  if (scoring.has_softcap) {
    for_each_in_block<kKeys>([&](int key) { score_grads[key] *= 1 - tanhs[key] * tanhs[key]; });
  }
  for_each_in_block<kKeys>([&](int key) {
    const bool is_hidden = terms[key] == kHidden<T>;
    weights[key] = is_hidden ? 0 : weights[key];
    score_grads[key] = is_hidden ? 0 : score_grads[key];
  });
  dropout.drop_in_block<kKeys>(weights, first_key);
}

// The step that both passes share: the weights of some queries for one block of keys, and the
// gradients of their scores. The caller stages the queries and the gradients of their results.
template <class T>
class ScoreGradients {
 public:
  ScoreGradients(const Backward<T>& shared, int64_t rows)
      : queries(rows, shared.call.head_size),
        grads(rows, shared.call.value_size),
        weights(rows, kKeysPerBlock),
        score_grads(rows, kKeysPerBlock),
        shared_(shared),
        scoring_(shared.call.weighting),
        staged_keys_(shared.call.head_size, kKeysPerBlock),
        staged_values_(shared.call.value_size, kKeysPerBlock) {
    // The columns past a short block's keys are never computed, but are read.
    weights.clear({0, rows});
    score_grads.clear({0, rows});
  }

  // Makes `keys` the current block. Later blocks end at `end`.
  void stage_keys(const Sequence& sequence, int64_t key_head, Range keys, int64_t end) {
    const Call& call = shared_.call;
    keys_ = keys;
    stage_block_transposed(call.key_rows(call.buffers.key, call.key, sequence, key_head), keys, end,
                           call.head_size, staged_keys_);
    stage_block_transposed(call.key_rows(call.buffers.value, call.value, sequence, key_head), keys,
                           end, call.value_size, staged_values_);
  }

  // Computes some rows of `weights` and `score_grads`. Row r belongs to `query_of_row[r]`.
  void compute(const Sequence& sequence, const Query* query_of_row, Range rows) {
    const Call& call = shared_.call;
    const int64_t columns = round_up(keys_.size(), kLanes);
    multiply<T>(queries.from(rows.first), staged_keys_.from(0), weights.from(rows.first),
                rows.size(), columns, call.head_size, /*accumulate=*/false);
    multiply<T>(grads.from(rows.first), staged_values_.from(0), score_grads.from(rows.first),
                rows.size(), columns, call.value_size, /*accumulate=*/false);
    for (int64_t row = rows.first; row < rows.end; ++row) {
      const Query& query = query_of_row[row];
      T terms[kKeysPerBlock];
      shared_.visible.read_block(sequence, query, keys_, terms);
      differentiate_row_(scoring_, Dropout(call, sequence, query), T(call.weighting.dropout_factor),
                         shared_.summaries[shared_.place_of(sequence, query)], keys_.first, terms,
                         weights[row], score_grads[row]);
    }
  }

  Matrix<T> queries, grads;
  Matrix<T> weights, score_grads;  // They have a column for each key of the block.

 private:
  const Backward<T>& shared_;
  const Scoring<T> scoring_;
  decltype(&differentiate_row<T>) const differentiate_row_ = widest<differentiate_row<T>>();
  Range keys_{};
  Matrix<T> staged_keys_, staged_values_;  // Both are transposed.
};

// Rows of gradients that are summed in pieces.
template <class T>
struct PiecewiseSums {
  PiecewiseSums(int64_t rows, int64_t size) : piece(rows, size), total(rows, size) {}

  void clear(Range rows) {
    piece.clear(rows);
    total.clear(rows);
  }

  // Adds a row's current piece to its total, and starts a new piece.
  void end_piece(int64_t row) {
    T *const from = piece[row], *const to = total[row];
    for (int64_t i = 0; i < total.columns; ++i) to[i] += from[i];
    piece.clear({row, row + 1});
  }

  Matrix<T> piece, total;
};

// Computes the gradients of tiles of queries on one thread.
template <class T>
class QueryWorker {
 public:
  // No tile may have more than `rows` rows.
  QueryWorker(Backward<T>& shared, int64_t rows)
      : shared_(shared),
        call_(shared.call),
        queries_(call_, shared.visible),
        scores_(shared, rows),
        staged_results_(rows, call_.value_size),
        staged_keys_(kKeysPerBlock, call_.head_size),
        sums_(rows, call_.head_size) {}

  void run_tile(const Tile& tile) {
    queries_.select(tile);
    queries_.stage(call_.buffers.query, call_.query, scores_.queries);
    queries_.stage(call_.buffers.grad, call_.grad, scores_.grads);
    queries_.stage(call_.buffers.out, call_.out, staged_results_);
    sums_.clear({0, queries_.count()});
    Range keys{};
    for (int64_t row = 0; row < queries_.count(); ++row) {
      summarize(row);
      keys.include(queries_[row].span);
      piece_ends_[row] = queries_[row].span.first + kTermsPerPiece;
    }
    for (int64_t key = keys.first; key < keys.end; key += kKeysPerBlock) {
      add_block(tile, keys.part(key, kKeysPerBlock), keys.end);
    }
    for (int64_t row = 0; row < queries_.count(); ++row) {
      sums_.end_piece(row);
      queries_.store(row, sums_.total[row], call_.head_size, T(call_.weighting.scale),
                     call_.buffers.query_grad, call_.query_grad);
    }
  }

 private:
  // Writes one query's summary, and what it adds to its sink's gradient.
  void summarize(int64_t row) {
    const Sequence& sequence = queries_.sequence();
    const Query& query = queries_[row];
    const Buffers& buffers = call_.buffers;
    const auto read = [&](void* data, const Strides& strides, Statistic which) {
      return Call::statistic<T>(data, strides, sequence, query.head, query.index, which);
    };
    const T lse_grad = buffers.statistics_grad
                           ? read(buffers.statistics_grad, call_.statistics_grad, kLogSumExp)
                           : 0;
    const T* const grad = scores_.grads[row];
    T* const products = staged_results_[row];
    for (int64_t i = 0; i < call_.value_size; ++i) products[i] *= grad[i];

    const int64_t place = shared_.place_of(sequence, query);
    QuerySummary<T>& summary = shared_.summaries[place];
    summary.shift = read(buffers.statistics, call_.statistics, kShift);
    summary.inverse_sum = read(buffers.statistics, call_.statistics, kInverseSum);
    summary.delta = (reduce_in_place<Add<T>>(products, call_.value_size) + 0) - lse_grad;
    summary.has_gradient =
        lse_grad != 0 || std::any_of(grad, grad + call_.value_size, [](T x) { return x != 0; });
    if (buffers.sinks) {
      const T sink = call_.sink(sequence, query.head);
      const T weight = exp_of(sink - summary.shift) * summary.inverse_sum;
      static_cast<T*>(buffers.sink_terms)[place] = -(weight * summary.delta) + 0;
    }
  }

  // Adds the terms of one block of keys to the tile's sums. Later blocks end at `end`.
  void add_block(const Tile& tile, Range keys, int64_t end) {
    const Sequence& sequence = *tile.sequence;
    Range rows{};
    for (int64_t row = 0; row < queries_.count(); ++row) {
      if (shared_.visible.sees_any(sequence, queries_[row], keys)) rows.include({row, row + 1});
    }
    if (rows.is_empty()) return;
    scores_.stage_keys(sequence, tile.key_head, keys, end);
    scores_.compute(sequence, queries_.data(), rows);

    const auto end_piece = [&](int64_t row) {
      sums_.end_piece(row);
      piece_ends_[row] += kTermsPerPiece;
    };
    int64_t pauses[kTileRows];
    for (int64_t row = rows.first; row < rows.end; ++row) {
      while (piece_ends_[row] < keys.first) end_piece(row);  // It ended in a skipped block.
      pauses[row] = piece_ends_[row] < keys.end ? piece_ends_[row] - keys.first : kNoPause;
    }
    stage_block(call_.key_rows(call_.buffers.key, call_.key, sequence, tile.key_head), keys,
                keys.end, staged_keys_);
    accumulate_with_pauses(scores_.score_grads.from(0), staged_keys_, keys.size(), sums_.piece,
                           rows, pauses, end_piece);
  }

  Backward<T>& shared_;
  const Call& call_;
  TileQueries<T> queries_;
  ScoreGradients<T> scores_;
  Matrix<T> staged_results_, staged_keys_;
  PiecewiseSums<T> sums_;
  int64_t piece_ends_[kTileRows];  // The key before which each row's current piece ends.
};

// Some queries of one head, whose terms make one piece of the keys' and the values' gradients.
struct Piece {
  int64_t head;
  Range queries;
  Range keys;  // No query of the piece sees a key outside these.
};

// Returns the pieces of the heads that use one head of keys, in the order in which they are added.
template <class T>
std::vector<Piece> pieces_of(const Backward<T>& shared, const Sequence& sequence,
                             int64_t key_head) {
  std::vector<Piece> pieces;
  const int64_t first_head = key_head * shared.call.group_size;
  for (int64_t head = first_head; head < first_head + shared.call.group_size; ++head) {
    int64_t end_of_seen_keys = 0;
    // A run's pieces are counted from its origin: its first query that sees a key and has a
    // gradient. `piece_end` is where the current piece ends, and means nothing before the origin.
    bool has_origin = false;
    int64_t piece_end = 0;
    for (int64_t index = 0; index < sequence.queries; ++index) {
      const Query query = shared.visible.query(sequence, head, index);
      if (!query.span.is_empty()) {
        if (query.span.first >= end_of_seen_keys) has_origin = false;  // A new run starts.
        end_of_seen_keys = std::max(end_of_seen_keys, query.span.end);
        if (!has_origin && shared.summaries[shared.place_of(sequence, query)].has_gradient) {
          has_origin = true;
          piece_end = index;
        }
      }
      if (!has_origin) continue;
      if (index == piece_end) {
        pieces.push_back({head, {index, index}, {}});
        piece_end += kTermsPerPiece;
      }
      pieces.back().queries.end = index + 1;
      pieces.back().keys.include(query.span);
    }
  }
  return pieces;
}

// A task of the pass over the keys.
struct KeyBlock {
  const Sequence* sequence;
  int64_t key_head;
  Range keys;
  const std::vector<Piece>* pieces;
};

// Computes the gradients of blocks of keys and values on one thread.
template <class T>
class KeyWorker {
 public:
  explicit KeyWorker(const Backward<T>& shared)
      : shared_(shared),
        call_(shared.call),
        scores_(shared, kQueriesPerStep),
        key_sums_(kKeysPerBlock, call_.head_size),
        value_sums_(kKeysPerBlock, call_.value_size) {}

  void run_block(const KeyBlock& block) {
    const Sequence& sequence = *block.sequence;
    const Range keys = block.keys;
    key_sums_.clear({0, keys.size()});
    value_sums_.clear({0, keys.size()});
    scores_.stage_keys(sequence, block.key_head, keys, keys.end);
    for (const Piece& piece : *block.pieces) {
      if (piece.keys.intersection(keys).is_empty()) continue;
      for (int64_t index = piece.queries.first; index < piece.queries.end;
           index += kQueriesPerStep) {
        add_queries(block, piece.head, piece.queries.part(index, kQueriesPerStep));
      }
      for (int64_t row = 0; row < keys.size(); ++row) {
        key_sums_.end_piece(row);
        value_sums_.end_piece(row);
      }
    }
    const Rows key_grads =
        call_.key_rows(call_.buffers.key_grad, call_.key_grad, sequence, block.key_head);
    const Rows value_grads =
        call_.key_rows(call_.buffers.value_grad, call_.value_grad, sequence, block.key_head);
    for (int64_t row = 0; row < keys.size(); ++row) {
      store_scaled(key_sums_.total[row], call_.head_size, T(call_.weighting.scale), key_grads,
                   keys.first + row);
      store_scaled(value_sums_.total[row], call_.value_size, T(call_.weighting.dropout_factor),
                   value_grads, keys.first + row);
    }
  }

 private:
  static constexpr int64_t kQueriesPerStep = kKeysPerBlock;  // It is what `stage_block` takes.

  // Adds the terms of some queries of one head to the block's current pieces.
  void add_queries(const KeyBlock& block, int64_t head, Range indices) {
    const Sequence& sequence = *block.sequence;
    Query queries[kQueriesPerStep];
    Range seeing{};
    for (int64_t index = indices.first; index < indices.end; ++index) {
      const Query& query = queries[index - indices.first] =
          shared_.visible.query(sequence, head, index);
      if (shared_.visible.sees_any(sequence, query, block.keys)) seeing.include({index, index + 1});
    }
    if (seeing.is_empty()) return;
    stage_block(call_.query_rows(call_.buffers.query, call_.query, sequence, head), seeing,
                sequence.queries, scores_.queries);
    stage_block(call_.query_rows(call_.buffers.grad, call_.grad, sequence, head), seeing,
                sequence.queries, scores_.grads);
    scores_.compute(sequence, queries + (seeing.first - indices.first), {0, seeing.size()});

    const auto add = [&](const Matrix<T>& factors, const Matrix<T>& rows, Matrix<T>& sums) {
      multiply<T>(factors.from(0).transposed(), rows.from(0), sums.from(0), block.keys.size(),
                  sums.padded_columns, seeing.size(), /*accumulate=*/true);
    };
    add(scores_.score_grads, scores_.queries, key_sums_.piece);
    add(scores_.weights, scores_.grads, value_sums_.piece);
  }

  const Backward<T>& shared_;
  const Call& call_;
  ScoreGradients<T> scores_;
  PiecewiseSums<T> key_sums_, value_sums_;
};

// Runs the backward pass with arithmetic in T, which is float or double.
template <class T>
const char* run_backward(const Call& call) {
  Backward<T> shared(call);
  if (const char* error = shared.visible.find_spans()) return error;
  const std::vector<Tile> tiles = tiles_of(call);
  const int64_t rows = most_rows(tiles);
  const double cost = 2 * total_cost(tiles);  // Each pass has about twice the forward's products.
  const char* error = share_tasks(
      tiles.size(), cost, [&] { return QueryWorker<T>(shared, rows); },
      [&](QueryWorker<T>& worker, int64_t task) { worker.run_tile(tiles[task]); });
  if (error) return error;

  std::vector<std::vector<Piece>> pieces(call.all_sequences.size() * call.key_heads());
  std::vector<KeyBlock> blocks;
  std::vector<Piece>* own_pieces = pieces.data();
  for (const Sequence& sequence : call.all_sequences) {
    const Range keys{0, sequence.keys};
    for (int64_t key_head = 0; key_head < call.key_heads(); ++key_head, ++own_pieces) {
      *own_pieces = pieces_of(shared, sequence, key_head);
      for (int64_t key = 0; key < keys.end; key += kKeysPerBlock) {
        blocks.push_back({&sequence, key_head, keys.part(key, kKeysPerBlock), own_pieces});
      }
    }
  }
  return share_tasks(
      blocks.size(), cost, [&] { return KeyWorker<T>(shared); },
      [&](KeyWorker<T>& worker, int64_t task) { worker.run_block(blocks[task]); });
}

}  // namespace

const char* attention_backward(const Call& call) {
  return call.element == Scalar::kF64 ? run_backward<double>(call) : run_backward<float>(call);
}

}  // namespace redux::cpu
