// Reduces elements that are packed in 32-bit words. Where the order does not matter and an
// instruction exists, narrow elements are combined without being unpacked, two or four at a time.
// That lets kernels on one- and two-byte elements keep up with memory.
#pragma once

#include "common/reducers.h"
#include "cuda/memory/vector.cuh"

namespace redux::cuda {

// A Combiner (common/combiners.h) whose accumulator is a word of packed elements, and which
// combines two words element by element. `R` is the reducer (common/reducers.h) whose operation it
// performs. It may be used only if kExists is true.
template <class R>
struct Wordwise {
  using Element = typename R::Element;
  using Acc = uint32_t;

  template <class Combiner>
  static constexpr bool kIs = std::is_same_v<typename R::Operation, Combiner>;
  static constexpr bool kOr = kIs<Or<typename R::Acc>>, kAnd = kIs<And<typename R::Acc>>;
  static constexpr bool kMax = kIs<Extreme<Element, /*kGreatest=*/true>>,
                        kMin = kIs<Extreme<Element, /*kGreatest=*/false>>;
  // Whether elements are combined as they are, and not first squared or turned into truth values.
  static constexpr bool kKeepsValue = R::kLift == Lift::kSame;
#if __CUDA_ARCH__ >= 800
  static constexpr bool kHasExtremes = sizeof(Element) < 4;
#else
  static constexpr bool kHasExtremes = sizeof(Element) < 4 && !kIsFloat<Element>;
#endif

  static constexpr bool kOrdered = false, kIndexed = false;
  static constexpr bool kExists =
      sizeof(Element) <= 4 &&
      (kOr || kAnd ||
       (kKeepsValue && (kIs<Xor<typename R::Acc>> || ((kMax || kMin) && kHasExtremes))));

  static REDUX_DEVICE Acc identity() { return repeated<Element, 1>(R::padding()).word[0]; }

  static REDUX_DEVICE Acc combine(Acc a, Acc b) {
    if constexpr (kOr) {
      return a | b;
    } else if constexpr (kAnd && !kKeepsValue) {
      // For `all`, keep the lesser magnitude, which is zero if either element is.
      constexpr Acc kMask = !kIsFloat<Element>     ? ~0u
                            : sizeof(Element) == 2 ? 0x7fff7fff
                                                   : 0x7fffffff;
      return extreme<Bits<Element>, /*kGreatest=*/false>(a & kMask, b & kMask);
    } else if constexpr (kMax || kMin) {
      return extreme<Element, kMax>(a, b);
    } else {
      return kAnd ? a & b : a ^ b;
    }
  }

 private:
  // Returns the elementwise maximum or minimum of two words of T.
  template <class T, bool kGreatest>
  static REDUX_DEVICE Acc extreme(Acc a, Acc b) {
    Acc result;
    if constexpr (std::is_same_v<T, Half>) {
      if constexpr (kGreatest) asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
      if constexpr (!kGreatest) asm("min.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      if constexpr (kGreatest) asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
      if constexpr (!kGreatest) asm("min.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    } else if constexpr (sizeof(T) == 1) {
      // The greater of two 16-bit values also has the greater upper byte. So one 16-bit comparison
      // gives the odd bytes, and another, after a shift by 8 bits, gives the even bytes. The
      // permutation interleaves the upper bytes of the two results.
      using Pair = std::conditional_t<std::is_signed_v<T>, int16_t, uint16_t>;
      const Acc lower = extreme<Pair, kGreatest>(a << 8, b << 8);
      result = __byte_perm(lower, extreme<Pair, kGreatest>(a, b), 0x7351);
    } else if constexpr (std::is_same_v<T, int16_t>) {
      result = kGreatest ? __vmaxs2(a, b) : __vmins2(a, b);
    } else if constexpr (std::is_same_v<T, uint16_t>) {
      result = kGreatest ? __vmaxu2(a, b) : __vminu2(a, b);
    } else {
      result = kGreatest ? max(a, b) : min(a, b);
    }
    return result;
  }
};

// Returns the total of the elements in `words`, combined as a binary tree that pairs neighbours
// first wherever the order matters (docs/order.md). kCount is a power of two. `first_index` is the
// first one's index in its row, which only argmax and argmin use.
template <class R, int kCount>
REDUX_DEVICE typename R::Acc reduce_words(Words<kCount> words, int64_t first_index) {
  using Element = typename R::Element;
  if constexpr (Wordwise<R>::kExists && kCount > 1) {
    return reduce_words<R>(Words<1>{{combine_tree<Wordwise<R>>(words.word)}}, first_index);
  } else if constexpr (sizeof(Element) == 1 && R::kLift == Lift::kSame &&
                       Wordwise<R>::template kIs<Add<uint64_t>>) {
    // A dot product with ones adds four bytes in one instruction.
    using Word = std::conditional_t<std::is_signed_v<Element>, int32_t, uint32_t>;
    Word sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = __dp4a(Word(words.word[i]), Word(0x01010101), sum);
    return sum;
  } else {
    Register<Element> elements[kCount * 4 / sizeof(Element)];
#pragma unroll
    for (int i = 0; i < kCount * 4 / int(sizeof(Element)); ++i) {
      elements[i] = widened<Element>(words, i);
    }
    return R::reduce(elements, first_index);
  }
}

}  // namespace redux::cuda
