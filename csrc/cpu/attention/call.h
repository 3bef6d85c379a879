// One call of attention, as the forward and the backward pass receive it.
#pragma once

#include <vector>

#include "cpu/attention/params.h"
#include "cpu/attention/sequences.h"

namespace redux::cpu {

// The addresses of a call's tensors. One that is absent is null, and an empty one may be.
struct Buffers {
  void *query, *key, *value, *mask, *sinks, *seeds, *query_offsets, *key_offsets, *out, *statistics;
  // Only the forward pass has these.
  void *key_lengths, *page_table;
  // Only the backward pass has these.
  void *grad, *statistics_grad, *query_grad, *key_grad, *value_grad, *sink_terms;
};

// The rows of the tensor of statistics. A weight is `exp(score - shift) * inverse_sum`.
enum Statistic { kLogSumExp, kShift, kInverseSum };

// A call's sizes and options, with its tensors, and the places of its sequences in them.
struct Call : Attention {
  Buffers buffers;
  std::vector<Sequence> all_sequences;

  int64_t key_heads() const { return heads / group_size; }

  // Returns one head of one sequence, in a tensor that has a row for each query.
  Rows query_rows(void* data, const Strides& strides, const Sequence& sequence,
                  int64_t head) const {
    const int64_t offset = strides.offset_of(sequence.batch, head, sequence.first_query);
    return Rows(data, element, offset, strides, Pages{});
  }

  // Returns one head of one sequence, in a tensor that has a row for each key.
  Rows key_rows(void* data, const Strides& strides, const Sequence& sequence,
                int64_t key_head) const {
    const int64_t offset = strides.offset_of(sequence.batch, key_head, sequence.first_key);
    return Rows(data, element, offset, strides, sequence.pages);
  }

  // Returns a statistic of one query. `data` and `strides` may also be those of their gradient.
  template <class T>
  static T& statistic(void* data, const Strides& strides, const Sequence& sequence, int64_t head,
                      int64_t query, Statistic which) {
    const int64_t offset = strides.offset_of(sequence.batch, head, which);
    return static_cast<T*>(data)[offset + sequence.first_query + query];
  }

  // Returns a head's sink. The call must have sinks.
  double sink(const Sequence& sequence, int64_t head) const {
    return visit_scalar(weighting.sinks_element, [&](auto tag) -> double {
      using Element = typename decltype(tag)::type;
      const Element* logits = static_cast<const Element*>(buffers.sinks);
      return Register<Element>(logits[sinks.offset_of(sequence.batch, head, 0)]);
    });
  }
};

// These run a call, and return null or an error message. They may also throw std::bad_alloc.
const char* attention_forward(const Call& call);
const char* attention_backward(const Call& call);

}  // namespace redux::cpu
