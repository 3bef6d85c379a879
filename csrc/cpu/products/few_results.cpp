// Products whose matrices have too few results to fill a vector: tiny matrices, and dot products.
// They take one multiply-add at a time, in the same order as tiles.cpp does.
#include <cmath>

#include "cpu/products/product.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

// Returns the first element of the batch's matrix `index`, or null for an absent bias.
template <class Element>
REDUX_INLINE Element* matrix(const Product& product, void* data, const MatrixStrides& strides,
                             int64_t index) {
  return data ? static_cast<Element*>(data) + product.offset(strides, index) : nullptr;
}

// Scales a total, adds its bias if there is one, and rounds it.
template <class Element, class T>
REDUX_INLINE Element finish(const Product& product, T total, const Element* bias) {
  total *= T(product.alpha);
  return converted<Element>(bias ? total + T(*bias) * T(product.beta) : total);
}

// Computes the batch's matrices [begin, end), one result at a time.
template <class Element>
REDUX_INLINE void multiply_tiny(const Product* shared_product, int64_t begin, int64_t end) {
  using T = Register<Element>;
  // The compiler knows that no store changes this copy.
  const Product product = *shared_product;
  for (int64_t index = begin; index < end; ++index) {
    const auto* left = matrix<Element>(product, product.left_data, product.left, index);
    const auto* right = matrix<Element>(product, product.right_data, product.right, index);
    const auto* bias = matrix<Element>(product, product.bias_data, product.bias, index);
    auto* out = matrix<Element>(product, product.out_data, product.out, index);
    for (int64_t i = 0; i < product.rows; ++i) {
      for (int64_t j = 0; j < product.columns; ++j) {
        const Element *row = left + i * product.left.row,
                      *column = right + j * product.right.column;
        T total = 0;
        for (int64_t k = 0; k < product.depth; ++k)
          total =
              std::fma(T(row[k * product.left.column]), T(column[k * product.right.row]), total);
        out[i * product.out.row + j * product.out.column] = finish(
            product, total, bias ? bias + i * product.bias.row + j * product.bias.column : nullptr);
      }
    }
  }
}

// The threads share the batch's matrices.
template <class Element>
const char* run_tiny(const Product& product) {
  const auto loop = vectorized<multiply_tiny<Element>>();
  const int64_t work = product.rows * product.columns * (product.depth + 1);
  return parallel_for(product.outer * product.inner, work,
                      [&](int64_t begin, int64_t end) { loop(&product, begin, end); });
}

// A chain is one run of one dot product. A thread advances this many together, which hides the
// latency of a multiply-add. Runs start in the same set of the cache, so more would evict each
// other.
constexpr int kChains = 4;
// A piece is the part of a chain that is converted at a time. Rows of kPitch use different cache
// sets.
constexpr int kPiece = 1024, kPitch = kPiece + 16;

// The next piece of each chain's two factors. They point into the operands if those hold contiguous
// elements of T, and otherwise at the staged copies.
template <class T>
struct Pieces {
  const T *left[kChains], *right[kChains];
  T staged_left[kChains][kPitch], staged_right[kChains][kPitch];
};

// Adds the products of one piece to each chain's total.
template <class T>
REDUX_INLINE void advance_chains(const Pieces<T>* pieces, int length, T* totals) {
  static_assert(kChains == 4);  // In an array, the compiler would pack the sums into integers.
  T a = totals[0], b = totals[1], c = totals[2], d = totals[3];
  const auto &left = pieces->left, &right = pieces->right;
  for (int k = 0; k < length; ++k) {
    a = std::fma(left[0][k], right[0][k], a), b = std::fma(left[1][k], right[1][k], b);
    c = std::fma(left[2][k], right[2][k], c), d = std::fma(left[3][k], right[3][k], d);
  }
  totals[0] = a, totals[1] = b, totals[2] = c, totals[3] = d;
}

// The threads share the chains. Then one thread adds each dot product's chains from left to right.
template <class Element>
const char* run_dots(const Product& product) {
  using T = Register<Element>;
  const int64_t results = product.outer * product.inner;
  const int64_t runs = ceil_div(product.depth, kRunLength), chains = results * runs;
  const int64_t longest = std::min(product.depth, kRunLength);
  const auto totals = allocate<T>(round_up(chains, kChains));
  if (!totals) return kOutOfHostMemory;
  const auto advance = vectorized<advance_chains<T>>();

  const auto run_chains = [&](int64_t task, Pieces<T>* pieces) {
    T* const task_totals = &totals[task * kChains];
    std::fill_n(task_totals, kChains, T(0));
    for (int64_t piece_start = 0; piece_start < longest; piece_start += kPiece) {
      const int length = std::min<int64_t>(kPiece, longest - piece_start);
      for (int i = 0; i < kChains; ++i) {
        const int64_t chain = task * kChains + i, k = chain % runs * kRunLength + piece_start;
        const int count = chain < chains ? std::clamp<int64_t>(product.depth - k, 0, length) : 0;
        // Returns `count` elements of one factor as contiguous T, padded to `length`.
        const auto stage = [&](void* data, const MatrixStrides& strides, int64_t k_stride,
                               T* staged, T padding) -> const T* {
          if (count) {
            Element* const first =
                matrix<Element>(product, data, strides, chain / runs) + k * k_stride;
            if constexpr (std::is_same_v<Element, T>) {
              if (k_stride == 1 && count == length) return first;
            }
            copy({first, product.element, 0, k_stride}, view_of(staged, kPitch), 1, count);
          }
          std::fill(staged + count, staged + length, padding);
          return staged;
        };
        // The padding's product is -0.0, and adding that changes no bit.
        pieces->left[i] = stage(product.left_data, product.left, product.left.column,
                                pieces->staged_left[i], -0.0);
        pieces->right[i] = stage(product.right_data, product.right, product.right.row,
                                 pieces->staged_right[i], 0.0);
      }
      advance(pieces, length, task_totals);
    }
  };
  const int64_t tasks = ceil_div<int64_t>(chains, kChains);
  if (const char* error = for_each_task<Pieces<T>>(tasks, kChains * longest, 1, run_chains))
    return error;

  for (int64_t index = 0; index < results; ++index) {
    T total = totals[index * runs];
    for (int64_t run = 1; run < runs; ++run) total += totals[index * runs + run];
    const auto* bias = matrix<Element>(product, product.bias_data, product.bias, index);
    *matrix<Element>(product, product.out_data, product.out, index) = finish(product, total, bias);
  }
  return nullptr;
}

template <bool kDots>
const char* run_few_results(const ProductParams& params, void* const* buffers, void*) {
  return visit_scalar(params.element, [&](auto element) -> const char* {
    using Element = typename decltype(element)::type;
    if constexpr (kIsFloat<Element>)
      return (kDots ? run_dots<Element> : run_tiny<Element>)({params, buffers});
    return kOutOfDate;
  });
}

const RegisterLauncher tiny("tiny_products", unpacking<ProductParams, run_few_results<false>>);
const RegisterLauncher dots("dot_products", unpacking<ProductParams, run_few_results<true>>);

}  // namespace
}  // namespace redux::cpu
