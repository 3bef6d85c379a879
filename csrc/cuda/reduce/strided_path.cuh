// Finds and loads the elements of a strided view, for strided.cuh. Dividing each element's index by
// the sizes of the dims would take longer than loading it. So a thread divides once for each
// subtree, which here is 32 consecutive elements of the row that is being reduced. It notes in bit
// masks where each dim's index wraps around to zero, and then steps from element to element with
// additions.
#pragma once

#include "cuda/kernel.cuh"
#include "cuda/reduce/strided_tile.h"

namespace redux::cuda {

// Divides by a prepared divisor. `value` must be below 2^31, or the sum could overflow.
REDUX_DEVICE Division<uint32_t> divide(uint32_t value, const Divisor32& divisor) {
  const uint32_t quotient = (__umulhi(value, divisor.magic) + value) >> divisor.shift;
  return {quotient, value - quotient * divisor.value};
}

// Returns the offset in elements of a flat index.
REDUX_DEVICE uint32_t offset_of(uint32_t index, const Indexer& indexer) {
  uint32_t offset = index * indexer.stride;
#pragma unroll
  for (const auto& wrap : indexer.wraps) offset += divide(index, wrap.period).quotient * wrap.jump;
  return offset;
}

// Holds an element's bits in a whole register. The compiler would pack narrower values, and so wait
// for each load before it issued the next.
template <class Element>
using Loaded = std::conditional_t<sizeof(Element) == 8, uint64_t, uint32_t>;

template <class Element>
REDUX_DEVICE Loaded<Element> as_loaded(Element element) {
  return same_bits<Bits<Element>>(element);
}

template <class Element>
REDUX_DEVICE Register<Element> value_of(Loaded<Element> loaded) {
  if constexpr (std::is_same_v<Element, BFloat16>) return same_bits<float>(loaded << 16);
  return same_bits<Element>(Bits<Element>(loaded));
}

// Loads an element with one predicated instruction, and leaves `loaded` alone unless `condition`
// holds.
template <class Element>
REDUX_DEVICE void load_if(bool condition, Loaded<Element>& loaded, const Element* address) {
#define REDUX_LOAD_IF(type, constraint)                                                      \
  asm volatile("{.reg .pred set; setp.ne.u32 set, %2, 0; @set ld.global." type " %0, [%1];}" \
               : constraint(loaded)                                                          \
               : "l"(address), "r"(uint32_t(condition)))
  if constexpr (sizeof(Element) == 1) REDUX_LOAD_IF("u8", "+r");
  if constexpr (sizeof(Element) == 2) REDUX_LOAD_IF("u16", "+r");
  if constexpr (sizeof(Element) == 4) REDUX_LOAD_IF("u32", "+r");
  if constexpr (sizeof(Element) == 8) REDUX_LOAD_IF("u64", "+l");
#undef REDUX_LOAD_IF
}

// Where the 32 elements of a subtree lie. Bit i of each mask is about element i. For example, if
// the fastest dim has size 3 and the subtree starts at index 32, then `wraps[0]` has bits 0, 3, 6,
// ..., since indices 32, 35, 38, ... are each the last before a wrap.
//
// A method's kWraps says how many of the dims, fastest first, may wrap around. A kWraps of 1 is the
// fast path, in which every element must also be present.
struct Path {
  uint32_t offset;            // The first element's offset in the input.
  uint32_t present;           // Set if the element is in the row, and not past its end.
  uint32_t wraps[kMaxWraps];  // Set if the faster dims wrap around after the element.

  // Returns the path that starts at index `first` of a row, which has `remaining` elements from
  // there on.
  static REDUX_DEVICE Path starting_at(uint32_t row_offset, uint32_t first, uint32_t remaining,
                                       const Indexer& indexer) {
    Path path{row_offset + first * indexer.stride, ~shifted_left(~0u, remaining)};
#pragma unroll
    for (int i = 0; i < kMaxWraps; ++i) {
      const auto& wrap = indexer.wraps[i];
      const auto [count, since_wrap] = divide(first, wrap.period);
      path.offset += count * wrap.jump;
      path.wraps[i] = shifted_left(wrap.multiples, wrap.period.value - 1 - since_wrap);
    }
    return path;
  }

  // Returns the offset of one of the path's elements.
  template <int kWraps>
  REDUX_DEVICE uint32_t offset_of(uint32_t element, const Indexer& indexer) const {
    uint32_t result = offset + element * indexer.stride;
#pragma unroll
    for (int i = 0; i < kWraps; ++i) {
      result += __popc(wraps[i] & ~shifted_left(~0u, element)) * indexer.wraps[i].jump;
    }
    return result;
  }

  // Returns the same path from a later element on. The masks are rotated, so the earlier elements'
  // bits come last.
  template <int kWraps>
  REDUX_DEVICE Path from(uint32_t element, const Indexer& indexer) const {
    Path path{offset_of<kWraps>(element, indexer), __funnelshift_r(present, present, element)};
#pragma unroll
    for (int i = 0; i < kWraps; ++i) path.wraps[i] = __funnelshift_r(wraps[i], wraps[i], element);
    return path;
  }

  // Returns the path of another lane in this lane's group of `lanes`.
  template <int kWraps>
  REDUX_DEVICE Path of_lane(int lane, int lanes) const {
    Path path{__shfl_sync(~0u, offset, lane, lanes), __shfl_sync(~0u, present, lane, lanes)};
#pragma unroll
    for (int i = 0; i < kWraps; ++i) path.wraps[i] = __shfl_sync(~0u, wraps[i], lane, lanes);
    return path;
  }

  // Loads the first kCount elements, and leaves alone those that are not present. With kExtraJump,
  // it also jumps by `extra_jump` after each element in the mask `extra_mask`.
  template <int kWraps, int kCount, bool kExtraJump = false, class Element>
  REDUX_DEVICE void load(Loaded<Element>* loaded, const Element* input, const Indexer& indexer,
                         uint32_t extra_mask = 0, uint32_t extra_jump = 0) const {
    uint32_t next_offset = offset;
#pragma unroll
    for (int element = 0; element < kCount; ++element) {
      const uint32_t bit = 1u << element;
      if (kWraps > 1 && !kExtraJump && element > 0 && element % 8 == 0 && element >= indexer.count)
        break;  // The whole row is shorter than a subtree.
      load_if(kWraps == 1 || present & bit, loaded[element], input + next_offset);
      next_offset += indexer.stride;
      if constexpr (kExtraJump) add_if(extra_mask, bit, next_offset, extra_jump);
#pragma unroll
      for (int i = 0; i < kWraps; ++i) add_if(wraps[i], bit, next_offset, indexer.wraps[i].jump);
    }
  }

 private:
  // Adds `term` to `sum` if the mask has the bit, with one predicated addition. The compiler would
  // turn the bit into a mask, in three more instructions.
  static REDUX_DEVICE void add_if(uint32_t mask, uint32_t bit, uint32_t& sum, uint32_t term) {
    asm("{.reg .pred set; .reg .b32 masked; and.b32 masked, %1, %2; setp.ne.u32 set, masked, 0;"
        "@set add.u32 %0, %0, %3;}"
        : "+r"(sum)
        : "r"(mask), "r"(bit), "r"(term));
  }

  // Returns `mask << bits`, which is zero from 32 bits on.
  static REDUX_DEVICE uint32_t shifted_left(uint32_t mask, uint32_t bits) {
    return __funnelshift_lc(0, mask, bits);
  }
};

}  // namespace redux::cuda
