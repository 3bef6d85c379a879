// Linear attention (common/recurrence.h) for long sequences, with the state in registers.
//
// One sequence gives a multiprocessor just one block, so nothing else hides that block's waits. Its
// threads therefore have two roles. The *workers* only do arithmetic (worker.cuh), on a chunk of
// tokens in shared memory (chunk.cuh). Meanwhile the *movers* write out the results of the previous
// chunk, and put the next one in its place (staging.cuh). A barrier ends each such round.
#include "common/decay.h"
#include "common/launcher.h"
#include "cuda/recurrence/staging.cuh"
#include "cuda/recurrence/worker.cuh"

namespace redux::cuda {
namespace {

// The two roles reach this at different places in the code, which `__syncthreads` does not allow.
REDUX_DEVICE void end_round() { __barrier_sync_count(1, kWorkers + kMovers); }

// A positive g is rare, and needs a division. Asking once for a whole quad lets the four
// exponentials overlap.
template <int kCount>
REDUX_DEVICE void to_decays(float (&logs)[kCount]) {
  bool grows = false;
  for (float log : logs) grows |= log > 0;
  if (grows) {
    for (float& log : logs) log = decay_of(log);
  } else {
    for (float& log : logs) log = decay_of(-fabsf(log));
  }
}

// The chunks of a sequence take turns in the two halves of shared memory.
template <class Token>
REDUX_DEVICE Token* chunk_in(int half) {
  return shared_memory<Token>() + half * kTokensOfAChunk<Token>;
}

template <class Token>
REDUX_DEVICE void work(const Place& place) {
  constexpr int kTokens = kTokensOfAChunk<Token>;
  Worker<Token> worker(place);
  if (place.start < place.end) end_round();
  int half = 0;
  for (int64_t left = place.end - place.start; left > 0; left -= kTokens, half ^= 1) {
    worker.run(chunk_in<Token>(half), smaller<int64_t>(left, kTokens));
    end_round();
  }
  worker.store_state();
}

template <class Token>
REDUX_DEVICE void move(const Place& place) {
  constexpr Pass kPass = Token::kPass;
  constexpr int kTokens = kTokensOfAChunk<Token>;
  constexpr bool kRunsBack = runs_back(kPass);
  const int rows = place.args.problem.rows, first = place.first_column, columns = place.columns;
  const float scale = place.args.problem.scale;
  using Rows = Stream<Token::kRows, kTokens>;
  using Columns = Stream<kColumns, kTokens>;
  Rows query(place, kQuery, kRunsBack, 0, rows), key(place, kKey, kRunsBack, 0, rows);
  Rows probe(place, kProbe, kRunsBack, 0, rows);
  Columns value(place, kValue, kRunsBack, first, columns);
  Columns grad(place, kGrad, kRunsBack, first, columns);
  Columns out(place, kOut, kRunsBack, first, columns);
  Columns probed(place, kProbed, kRunsBack, first, columns);
  Stream<1, kTokens> beta(place, kBeta, kRunsBack, 0, 1);
  Stream<decltype(Token::decay)::kWidth, kTokens> g(
      place, kG, kRunsBack, Token::kDecaysRows ? 0 : first, Token::kDecaysRows ? rows : columns);

  // These count the tokens of four successive chunks, from the newest to the oldest.
  int fetching = 0, staging = 0, working = 0, writing = 0;
  int64_t unfetched = place.end - place.start;
  int half = 0;
  do {
    writing = working, working = staging, staging = fetching;
    fetching = smaller<int64_t>(unfetched, kTokens), unfetched -= fetching;
    Token* const chunk = chunk_in<Token>(half ^= 1);
    const auto field = [chunk](auto member) {
      return [=](int token) -> auto& { return chunk[token].*member; };
    };
    if (staging) {
      const auto same = [](auto&) {};
      const auto scaled = [scale](auto& values) {
        for (float& value : values) value *= scale;
      };
      key.stage(field(&Token::key), same), value.stage(field(&Token::value), same);
      g.stage(field(&Token::decay), [](auto& logs) { to_decays(logs); });
      if constexpr (Token::kHasQuery) query.stage(field(&Token::query), same);
      if constexpr (has_probe(kPass)) probe.stage(field(&Token::probe), same);
      if constexpr (has_beta(kPass)) beta.stage(field(&Token::beta), same);
      if constexpr (kRunsBack) grad.stage(field(&Token::grad), scaled);
    }
    key.fetch(fetching), value.fetch(fetching), g.fetch(fetching);
    if constexpr (Token::kHasQuery) query.fetch(fetching);
    if constexpr (has_probe(kPass)) probe.fetch(fetching);
    if constexpr (has_beta(kPass)) beta.fetch(fetching);
    if constexpr (kRunsBack) grad.fetch(fetching);
    if (writing) {
      if constexpr (Token::kHasOut)
        out.write(writing, field(&Token::out), writes_updates(kPass) ? 1 : scale);
      if constexpr (Token::kHasProbed) probed.write(writing, field(&Token::probed));
    }
    if (staging || working) end_round();
  } while (fetching || staging || working);
  place.check_offsets();
}

template <class Token>
__global__ void __launch_bounds__(kWorkers + kMovers, Token::kRows < kMostRows ? 2 : 1)
    prefill_kernel(const __grid_constant__ RecurrenceArgs args) {
  const Place place(args);
  // The shuffle shows the compiler that a whole warp takes the same branch.
  if (__shfl_sync(~0u, threadIdx.x, 0) >= kWorkers) return move<Token>(place);
  work<Token>(place);
}

template <class Token>
const char* launch_for_tokens(RecurrenceArgs& args, void* stream) {
  const auto* const kernel = reinterpret_cast<const void*>(prefill_kernel<Token>);
  args.config.shared_bytes = 2 * kTokensOfAChunk<Token> * sizeof(Token);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       args.config.shared_bytes);
  return launch(kernel, args.config, &args, stream);
}

using Launch = const char* (*)(RecurrenceArgs&, void*);

template <Pass kPass>
Launch for_pass(const Problem& problem) {
  return with_rows_for(problem, [&](auto rows) {
    return problem.vectors[kG].channel_stride ? launch_for_tokens<StagedToken<kPass, rows, true>>
                                              : launch_for_tokens<StagedToken<kPass, rows, false>>;
  });
}

const char* launch_prefill(const RecurrenceParams& params, void* const* buffers, void* stream) {
  constexpr Launch (*kByPass[])(const Problem&) = {
      for_pass<Pass::kDelta>,       for_pass<Pass::kPlain>, for_pass<Pass::kUpdates>,
      for_pass<Pass::kUpdatesBack>, for_pass<Pass::kProbe>, for_pass<Pass::kProbeBack>};
  RecurrenceArgs args{params};
  std::memcpy(args.buffers, buffers, sizeof(args.buffers));
  return kByPass[int(params.problem.which)](params.problem)(args, stream);
}

const RegisterLauncher launcher("recurrence_prefill", unpacking<RecurrenceParams, launch_prefill>);

}  // namespace
}  // namespace redux::cuda
