// The recurrence of linear attention on the CPU (common/recurrence.h).
//
// The state's columns are independent of each other. So a task takes a few columns of one head of
// one sequence through all its tokens, with vectors that run across those columns. It converts the
// inputs of a chunk of tokens to float32 at a time.
#include <cmath>

#include "common/decay.h"
#include "cpu/matrices/matrices.h"
#include "cpu/recurrence/params.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

using namespace recurrence;

constexpr int64_t kChunkTokens = 16;

// One task's state, and the vectors of a chunk's tokens. Each of those has a row for every token.
struct Chunk {
  Pass pass;
  bool decays_rows;
  float scale;
  int64_t rows, tokens, pitch;
  float *state, *vectors[kVectorBuffers];
};

// Calls `update(row, elements)` for each row of the state, and then returns `factors @ state`.
template <int kWidth, class Update>
REDUX_INLINE void update_and_sum(const Chunk& chunk, const float* factors, float (&total)[kWidth],
                                 Update update) {
  float chains[kChains][kWidth];
  for (int chain = 0; chain < kChains; ++chain) {
    float sums[kWidth] = {};
    for (int64_t row = chain; row < chunk.rows; row += kChains) {
      float* __restrict const elements = chunk.state + row * kWidth;
      const float factor = factors[row];
      update(row, elements);
      for (int j = 0; j < kWidth; ++j) sums[j] = std::fma(factor, elements[j], sums[j]);
    }
    std::copy_n(sums, kWidth, chains[chain]);
  }
  for (int j = 0; j < kWidth; ++j) {
    total[j] = ((chains[0][j] + chains[1][j]) + (chains[2][j] + chains[3][j])) +
               ((chains[4][j] + chains[5][j]) + (chains[6][j] + chains[7][j]));
  }
}

template <int kWidth>
REDUX_INLINE void run_token(const Chunk& chunk, int64_t token) {
  const auto vector = [&](Buffer buffer) { return chunk.vectors[buffer] + token * chunk.pitch; };
  const float *const query = vector(kQuery), *const key = vector(kKey), *const decay = vector(kG);
  const Pass pass = chunk.pass;
  float column_decays[kWidth], grad[kWidth], probed[kWidth], update[kWidth], read[kWidth];
  std::copy_n(decay, kWidth, column_decays);
  const auto decay_row = [&](int64_t row, float* __restrict elements) {
    if (const float factor = decay[row]; chunk.decays_rows) {
      for (int j = 0; j < kWidth; ++j) elements[j] *= factor;
    } else {
      for (int j = 0; j < kWidth; ++j) elements[j] *= column_decays[j];
    }
  };
  const auto add_product = [](float factor, const float* addends, float* __restrict elements) {
    for (int j = 0; j < kWidth; ++j) elements[j] = std::fma(factor, addends[j], elements[j]);
  };

  const float* const probe = has_probe(pass) ? vector(kProbe) : key;
  if (runs_back(pass)) {
    for (int j = 0; j < kWidth; ++j) grad[j] = vector(kGrad)[j] * chunk.scale;
    update_and_sum(chunk, probe, probed,
                   [&](int64_t row, float* elements) { add_product(query[row], grad, elements); });
  } else if (pass != Pass::kPlain) {
    update_and_sum(chunk, probe, probed, decay_row);
  }

  std::copy_n(vector(kValue), kWidth, update);
  if (has_beta(pass)) {
    for (int j = 0; j < kWidth; ++j) probed[j] = update[j] - probed[j];
    for (int j = 0; j < kWidth; ++j) update[j] = probed[j] * vector(kBeta)[j];
  }
  if (pass != Pass::kPlain) std::copy_n(probed, kWidth, vector(kProbed));
  if (reads_by_query(pass)) {
    update_and_sum(chunk, query, read, [&](int64_t row, float* elements) {
      if (pass == Pass::kPlain) decay_row(row, elements);
      add_product(key[row], update, elements);
    });
    for (int j = 0; j < kWidth; ++j) vector(kOut)[j] = read[j] * chunk.scale;
    return;
  }
  std::copy_n(update, kWidth, vector(kOut));
  for (int64_t row = 0; row < chunk.rows; ++row) {
    add_product(key[row], update, chunk.state + row * kWidth);
    if (runs_back(pass)) decay_row(row, chunk.state + row * kWidth);
  }
}

template <int kWidth>
REDUX_INLINE void run_chunk(const Chunk* chunk) {
  float* const decays = chunk->vectors[kG];
  const int64_t decay_count = chunk->decays_rows ? chunk->rows : kWidth;
  for (int64_t step = 0; step < chunk->tokens; ++step) {
    const int64_t token = runs_back(chunk->pass) ? chunk->tokens - 1 - step : step;
    for (int64_t i = token * chunk->pitch; i < token * chunk->pitch + decay_count; ++i)
      decays[i] = decay_of(decays[i]);
    run_token<kWidth>(*chunk, token);
  }
}

template <int kWidth>
const char* run_tasks(const Problem& problem, void* const* buffers) {
  static const auto run = widest<run_chunk<kWidth>>();
  const auto* const offsets = static_cast<const int64_t*>(buffers[kOffsets]);
  const int64_t blocks = ceil_div<int64_t>(problem.columns, kWidth), rows = problem.rows;
  const int64_t pitch = round_up(std::max<int64_t>(rows, kWidth), 16);
  const int64_t chunk_size = std::min(kChunkTokens, problem.tokens) * pitch;
  const int64_t scratch_size = kVectorBuffers * chunk_size + rows * kWidth;

  const auto run_task = [&](int64_t task, float* scratch) {
    const int64_t column = task % blocks * kWidth, head = task / blocks % problem.heads;
    const int64_t sequence = task / blocks / problem.heads;
    const int64_t columns = std::min<int64_t>(kWidth, problem.columns - column);
    const int64_t start = offsets ? offsets[sequence] : 0;
    const int64_t length = offsets ? offsets[sequence + 1] - start : problem.tokens;
    std::fill_n(scratch, scratch_size, 0.0f);
    Chunk chunk{problem.which, bool(problem.decays_rows), float(problem.scale), rows, 0, pitch};
    for (int i = 0; i < kVectorBuffers; ++i) chunk.vectors[i] = scratch + i * chunk_size;
    chunk.state = scratch + kVectorBuffers * chunk_size;
    const auto state_in = [&](void* data, const StateStrides& strides) {
      const View states{data, Scalar::kF32, strides.row, strides.column};
      return states.moved(sequence * strides.sequence + head * strides.head).from(0, column);
    };
    const View state = view_of(chunk.state, kWidth);
    if (buffers[kInitialState])
      copy(state_in(buffers[kInitialState], problem.initial_state), state, rows, columns);

    for (int64_t done = 0; done < length; done += kChunkTokens) {
      chunk.tokens = std::min(kChunkTokens, length - done);
      const int64_t first =
          start + (runs_back(problem.which) ? length - done - chunk.tokens : done);
      const auto transfer = [&](int buffer) {
        const Vectors& vectors = problem.vectors[buffer];
        const bool is_for_rows = buffer < kValue || (buffer == kG && problem.decays_rows);
        const View all{buffers[buffer], vectors.element, vectors.token_stride,
                       vectors.channel_stride};
        const int64_t offset = (offsets ? 0 : sequence) * vectors.sample_stride +
                               head / vectors.sharing_heads * vectors.head_stride;
        const View part = all.moved(offset).from(first, is_for_rows ? 0 : column);
        const View staged = view_of(chunk.vectors[buffer], pitch);
        copy(buffer < kOut ? part : staged, buffer < kOut ? staged : part, chunk.tokens,
             is_for_rows ? rows : columns);
      };
      if (!problem.decays_rows) std::fill_n(chunk.vectors[kG], chunk_size, 0.0f);
      for (int buffer = 0; buffer < kVectorBuffers; ++buffer) {
        if (buffer == kOut) run(&chunk);
        if (buffers[buffer]) transfer(buffer);
      }
    }
    const int64_t size = rows * problem.columns;
    const StateStrides contiguous{problem.heads * size, size, problem.columns, 1};
    copy(state, state_in(buffers[kFinalState], contiguous), rows, columns);
  };
  return for_each_task<float>(problem.sequences * problem.heads * blocks,
                              (problem.tokens + 1) * rows * kWidth / 2, scratch_size, run_task);
}

const char* launch(const RecurrenceParams& params, void* const* buffers, void* /*stream*/) {
  const Problem& problem = params.problem;
  if (const auto* const offsets = static_cast<const int64_t*>(buffers[kOffsets])) {
    const int64_t* const end = offsets + problem.sequences;
    if (*offsets < 0 || *end > problem.tokens || !std::is_sorted(offsets, end + 1))
      return "gated_delta_rule: offsets decrease, or leave the input";
  }
  return problem.columns <= 8 ? run_tasks<8>(problem, buffers) : run_tasks<32>(problem, buffers);
}

const RegisterLauncher launcher("recurrence", unpacking<RecurrenceParams, launch>);

}  // namespace
}  // namespace redux::cpu
