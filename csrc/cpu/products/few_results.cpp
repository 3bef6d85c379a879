// Products whose matrices have too few results to fill a vector: tiny matrices, and dot products.
// They use scalar fused multiply-adds, in the same order as tiles.cpp, so the bits are the same.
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

// Returns `total * alpha + *bias * beta`, rounded to Element. `bias` may be null.
template <class Element, class T>
REDUX_INLINE Element finish(const Product& product, T total, const Element* bias) {
  total *= T(product.alpha);
  return converted<Element>(bias ? total + T(*bias) * T(product.beta) : total);
}

// Computes the batch's matrices [begin, end), one result at a time. `depth` must be at most
// kRunLength, since this does not cut it into runs.
template <class Element>
REDUX_INLINE void multiply_tiny(const Product* shared_product, int64_t begin, int64_t end) {
  using T = Register<Element>;
  // The stores cannot alias a local copy, so the compiler need not reload its fields.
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

// Computes a batch of tiny products, whose matrices are divided among the threads.
template <class Element>
const char* run_tiny(const Product& product) {
  const auto loop = vectorized<multiply_tiny<Element>>();
  const int64_t work = product.rows * product.columns * (product.depth + 1);
  return parallel_for(product.outer * product.inner, work,
                      [&](int64_t begin, int64_t end) { loop(&product, begin, end); });
}

// A dot product is cut into runs of kRunLength elements, and a chain is the sequence of
// multiply-adds over one run. A thread advances kChains chains together, which hides the latency of
// a multiply-add. Runs start a power of two apart, and thus in the same cache set, so more chains
// would evict each other's data.
constexpr int kChains = 4;
// A piece is the kPiece elements of a chain that are converted at a time. The converted copies lie
// kPitch elements apart, so that they fall in different cache sets.
constexpr int kPiece = 1024, kPitch = kPiece + 16;

// The next piece of each chain's two operands. `left` and `right` point into the tensors where
// those hold a whole contiguous piece of T, and otherwise at the staged copies.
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

// Computes a batch of dot products. The chains are divided among the threads, and chain c is run c
// % runs of dot product c / runs. One thread then adds up each product's chains, left to right.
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
            copy({first, product.element, /*row_stride=*/0, k_stride}, view_of(staged, kPitch),
                 /*rows=*/1, count);
          }
          std::fill(staged + count, staged + length, padding);
          return staged;
        };
        // The padding's product is -0.0, and adding that changes no bit.
        pieces->left[i] = stage(product.left_data, product.left, product.left.column,
                                pieces->staged_left[i], /*padding=*/-0.0);
        pieces->right[i] = stage(product.right_data, product.right, product.right.row,
                                 pieces->staged_right[i], /*padding=*/0.0);
      }
      advance(pieces, length, task_totals);
    }
  };
  const int64_t tasks = ceil_div<int64_t>(chains, kChains);
  if (const char* error =
          for_each_task<Pieces<T>>(tasks, kChains * longest, /*scratch_size=*/1, run_chains))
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
const char* run_few_results(const ProductParams& params, void* const* buffers, void* /*stream*/) {
  return visit_scalar(params.element, [&](auto element) -> const char* {
    using Element = typename decltype(element)::type;
    if constexpr (kIsFloat<Element>)
      return (kDots ? run_dots<Element> : run_tiny<Element>)({params, buffers});
    return kOutOfDate;
  });
}

const RegisterLauncher tiny("tiny_products",
                            unpacking<ProductParams, run_few_results</*kDots=*/false>>);
const RegisterLauncher dots("dot_products",
                            unpacking<ProductParams, run_few_results</*kDots=*/true>>);

}  // namespace
}  // namespace redux::cpu
