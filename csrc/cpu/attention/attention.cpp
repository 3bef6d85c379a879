// The launcher of attention on the CPU. docs/attention.md gives the formulas.
//
// It finds where the sequences lie and checks that, and then runs forward.cpp or backward.cpp.
// Those two are built from:
//
//   sequences.h    where a sequence's rows lie, whether it is padded, packed or paged
//   visibility.h   which keys a query sees
//   staging.h      copies of rows, in the dtype and the layout that the products need
//   tiles.h        the sets of queries that a thread computes together
//   weighting.h    the steps from a product to a score, and dropout
//   softmax.h      the online softmax, and the merging of its states
#include <new>

#include "common/launcher.h"
#include "cpu/attention/call.h"

namespace redux::cpu {
namespace {

// Names the launcher's buffers. _operators/attention/cpu.py lists them in the same order.
Buffers named_buffers(void* const* next, bool is_backward) {
  Buffers named{};
  for (void** buffer :
       {&named.query, &named.key, &named.value, &named.mask, &named.sinks, &named.seeds,
        &named.query_offsets, &named.key_offsets, &named.out, &named.statistics}) {
    *buffer = *next++;
  }
  if (is_backward) {
    for (void** buffer : {&named.grad, &named.statistics_grad, &named.query_grad, &named.key_grad,
                          &named.value_grad, &named.sink_terms}) {
      *buffer = *next++;
    }
  } else {
    for (void** buffer : {&named.key_lengths, &named.page_table}) *buffer = *next++;
  }
  return named;
}

// Returns whether the offsets of `sequences` sequences never decrease, and stay within `rows`.
bool are_valid_offsets(Indices offsets, int64_t sequences, int64_t rows) {
  for (int64_t i = 0; i < sequences; ++i) {
    if (offsets[i + 1] < offsets[i]) return false;
  }
  return offsets[0] >= 0 && offsets[sequences] <= rows;
}

// Returns whether the pages that hold a sequence's keys are all in a pool of `pool_keys` keys.
bool are_valid_pages(const Sequence& sequence, int64_t pool_keys) {
  const Pages& pages = sequence.pages;
  const int64_t used_pages = ceil_div(sequence.keys, pages.size), pool = pool_keys / pages.size;
  for (int64_t page = 0; page < used_pages; ++page) {
    if (pages[page] < 0 || pages[page] >= pool) return false;
  }
  return true;
}

// Lists a packed call's sequences. Returns false if an offset, a length or a page breaks the rules
// of _operators/attention/sequences.py.
bool list_packed(const Sequences& all, const Buffers& buffers, std::vector<Sequence>& sequences) {
  const Indices query_offsets{buffers.query_offsets, all.index_element};
  const Indices key_offsets{buffers.key_offsets, all.index_element};
  const Indices key_lengths{buffers.key_lengths, all.index_element};
  const Indices page_table{buffers.page_table, all.index_element};
  const bool is_paged = all.page_size > 0;
  if (!are_valid_offsets(query_offsets, all.number, all.queries)) return false;
  if (!is_paged && !are_valid_offsets(key_offsets, all.number, all.keys)) return false;

  for (int64_t i = 0; i < all.number; ++i) {
    const int64_t queries = query_offsets[i + 1] - query_offsets[i];
    const int64_t first_key = is_paged ? 0 : key_offsets[i];
    const int64_t room =
        is_paged ? all.page_size * all.table_width : key_offsets[i + 1] - first_key;
    const int64_t keys = key_lengths.data ? key_lengths[i] : room;
    if (queries > all.most_queries || keys < 0 || keys > std::min(room, all.most_keys))
      return false;
    const Pages pages{page_table, i * all.table_width, all.page_size};
    sequences.push_back({/*batch=*/0, query_offsets[i], queries, first_key, keys, pages});
    if (is_paged && !are_valid_pages(sequences.back(), all.keys)) return false;
  }

  // The rows outside every sequence need results too. So such queries are listed as sequences that
  // have no keys, and such keys as sequences that have no queries.
  for (Range rows : {Range{0, query_offsets[0]}, Range{query_offsets[all.number], all.queries}}) {
    sequences.push_back({/*batch=*/0, rows.first, rows.size(), 0, 0, Pages{}});
  }
  if (is_paged) return true;
  for (Range rows : {Range{0, key_offsets[0]}, Range{key_offsets[all.number], all.keys}}) {
    sequences.push_back({/*batch=*/0, 0, 0, rows.first, rows.size(), Pages{}});
  }
  return true;
}

const char* run_attention(const AttentionParams& params, void* const* buffers, void* /*stream*/) {
  try {
    Call call{params.attention, named_buffers(buffers, params.attention.backward), {}};
    const Sequences& all = call.sequences;
    if (!all.is_packed) {
      for (int64_t batch = 0; batch < all.number; ++batch) {
        call.all_sequences.push_back({batch, 0, all.queries, 0, all.keys, Pages{}});
      }
    } else if (!list_packed(all, call.buffers, call.all_sequences)) {
      return "an offset, a length or a page is out of range";
    }
    return call.backward ? attention_backward(call) : attention_forward(call);
  } catch (const std::bad_alloc&) {
    return kOutOfHostMemory;
  }
}

const RegisterLauncher launcher("attention", unpacking<AttentionParams, run_attention>);

}  // namespace
}  // namespace redux::cpu
