// The element types, and the types that arithmetic on them is done in.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstring>
#include <type_traits>

#include "common/basics.h"

namespace redux {

using Half = torch::headeronly::Half;
using BFloat16 = torch::headeronly::BFloat16;

template <class T>
constexpr bool kIsFloat = !std::is_integral_v<T>;

// A GPU has no 8- or 16-bit registers, so it widens such integers to 32 bits. A CPU keeps their
// size, since its SIMD vectors then hold more of them.
#ifdef __CUDACC__
template <class T>
using IntegerRegister = std::conditional_t<(sizeof(T) < 4), int32_t, T>;
#else
template <class T>
using IntegerRegister = T;
#endif

// The type in which a T is held while it is worked on. It represents every value of T exactly.
template <class T>
using Register = std::conditional_t<kIsFloat<T>, std::conditional_t<sizeof(T) == 8, double, float>,
                                    IntegerRegister<T>>;

// The unsigned integer of T's size.
template <class T>
using Bits =
    std::conditional_t<sizeof(T) == 1, uint8_t,
                       std::conditional_t<sizeof(T) == 2, uint16_t,
                                          std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

// Like C++20's std::bit_cast.
template <class To, class From>
REDUX_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Returns the sum that `add` stores. Integers wrap, and floats are rounded once.
template <class T>
REDUX_INLINE T add_elements(T left, T right) {
  if constexpr (kIsFloat<T>) {
    return T(Register<T>(left) + Register<T>(right));
  } else {
    return T(Bits<T>(left) + Bits<T>(right));
  }
}

// Passes a type to a generic lambda, which reads it as `typename decltype(tag)::type`.
template <class T>
struct Tag {
  using type = T;
};

// Returns `visit(Tag<T>{})` for the type that `scalar` names.
template <class Visit>
auto visit_scalar(Scalar scalar, Visit visit) -> decltype(visit(Tag<float>{})) {
  switch (scalar) {
    case Scalar::kU8:
      return visit(Tag<uint8_t>{});
    case Scalar::kI8:
      return visit(Tag<int8_t>{});
    case Scalar::kI16:
      return visit(Tag<int16_t>{});
    case Scalar::kI32:
      return visit(Tag<int32_t>{});
    case Scalar::kI64:
      return visit(Tag<int64_t>{});
    case Scalar::kF16:
      return visit(Tag<Half>{});
    case Scalar::kBF16:
      return visit(Tag<BFloat16>{});
    case Scalar::kF32:
      return visit(Tag<float>{});
    case Scalar::kF64:
      return visit(Tag<double>{});
  }
  return {};
}

}  // namespace redux
