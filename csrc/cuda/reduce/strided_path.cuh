// Finds and loads the elements of a strided view. A thread divides once for each subtree, and then
// steps from element to element by bit masks.
#pragma once

#include "cuda/kernel.cuh"
#include "cuda/reduce/strided_tile.h"

namespace redux::cuda {

REDUX_DEVICE Division<uint32_t> divide(uint32_t value, const Divisor32& by) {
  const uint32_t quotient = (__umulhi(value, by.magic) + value) >> by.shift;
  return {quotient, value - quotient * by.value};
}

REDUX_DEVICE uint32_t offset_of(uint32_t index, const Offsets& by) {
  uint32_t offset = index * by.stride;
#pragma unroll
  for (const auto& wrap : by.wraps) offset += divide(index, wrap.period).quotient * wrap.jump;
  return offset;
}

// An element's bits in a whole register. The compiler would pack narrower ones, and so wait for
// each load before it issued the next.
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

template <class Element>
REDUX_DEVICE void load_if(bool wanted, Loaded<Element>& loaded, const Element* address) {
#define REDUX_LOAD_IF(type, constraint)                                                      \
  asm volatile("{.reg .pred set; setp.ne.u32 set, %2, 0; @set ld.global." type " %0, [%1];}" \
               : constraint(loaded)                                                          \
               : "l"(address), "r"(uint32_t(wanted)))
  if constexpr (sizeof(Element) == 1) REDUX_LOAD_IF("u8", "+r");
  if constexpr (sizeof(Element) == 2) REDUX_LOAD_IF("u16", "+r");
  if constexpr (sizeof(Element) == 4) REDUX_LOAD_IF("u32", "+r");
  if constexpr (sizeof(Element) == 8) REDUX_LOAD_IF("u64", "+l");
#undef REDUX_LOAD_IF
}

// The way through a subtree. Bit i of a mask is about its element i. A method's kWraps says how
// many of the wraps may happen. If it is 1, every element must also be present.
struct Path {
  uint32_t offset;            // Of the first element.
  uint32_t present;           // The element is in the row.
  uint32_t wraps[kMaxWraps];  // After it, the faster dims wrap around.

  // From place `first` of a row, where `left` elements remain.
  static REDUX_DEVICE Path at(uint32_t row_offset, uint32_t first, uint32_t left,
                              const Offsets& by) {
    Path path{row_offset + first * by.stride, ~shifted_left(~0u, left)};
#pragma unroll
    for (int i = 0; i < kMaxWraps; ++i) {
      const auto& wrap = by.wraps[i];
      const auto [count, since] = divide(first, wrap.period);
      path.offset += count * wrap.jump;
      path.wraps[i] = shifted_left(wrap.multiples, wrap.period.value - 1 - since);
    }
    return path;
  }

  template <int kWraps>
  REDUX_DEVICE uint32_t offset_of(uint32_t element, const Offsets& by) const {
    uint32_t result = offset + element * by.stride;
#pragma unroll
    for (int i = 0; i < kWraps; ++i) {
      result += __popc(wraps[i] & ~shifted_left(~0u, element)) * by.wraps[i].jump;
    }
    return result;
  }

  // The same way from a later element on. The masks are rotated.
  template <int kWraps>
  REDUX_DEVICE Path from(uint32_t element, const Offsets& by) const {
    Path path{offset_of<kWraps>(element, by), __funnelshift_r(present, present, element)};
#pragma unroll
    for (int i = 0; i < kWraps; ++i) path.wraps[i] = __funnelshift_r(wraps[i], wraps[i], element);
    return path;
  }

  template <int kWraps>
  REDUX_DEVICE Path of_lane(int lane, int lanes) const {
    Path path{__shfl_sync(~0u, offset, lane, lanes), __shfl_sync(~0u, present, lane, lanes)};
#pragma unroll
    for (int i = 0; i < kWraps; ++i) path.wraps[i] = __shfl_sync(~0u, wraps[i], lane, lanes);
    return path;
  }

  // Leaves alone what is not present. After the elements in `extra`, it also jumps by `extra_jump`.
  template <int kWraps, int kCount, bool kExtra = false, class Element>
  REDUX_DEVICE void load(Loaded<Element>* loaded, const Element* input, const Offsets& by,
                         uint32_t extra = 0, uint32_t extra_jump = 0) const {
    uint32_t at = offset;
#pragma unroll
    for (int element = 0; element < kCount; ++element) {
      const uint32_t bit = 1u << element;
      if (kWraps > 1 && !kExtra && element > 0 && element % 8 == 0 && element >= by.count)
        break;  // Short rows.
      load_if(kWraps == 1 || present & bit, loaded[element], input + at);
      at += by.stride;
      if constexpr (kExtra) add_if(extra, bit, at, extra_jump);
#pragma unroll
      for (int i = 0; i < kWraps; ++i) add_if(wraps[i], bit, at, by.wraps[i].jump);
    }
  }

 private:
  // One predicated addition. The compiler would make the bit a mask, in three more instructions.
  static REDUX_DEVICE void add_if(uint32_t mask, uint32_t bit, uint32_t& sum, uint32_t term) {
    asm("{.reg .pred set; .reg .b32 masked; and.b32 masked, %1, %2; setp.ne.u32 set, masked, 0;"
        "@set add.u32 %0, %0, %3;}"
        : "+r"(sum)
        : "r"(mask), "r"(bit), "r"(term));
  }

  // Zero from 32 places on.
  static REDUX_DEVICE uint32_t shifted_left(uint32_t mask, uint32_t places) {
    return __funnelshift_lc(0, mask, places);
  }
};

}  // namespace redux::cuda
