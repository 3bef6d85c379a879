// Products whose matrices have too few results to fill a vector: tiny matrices, and dot products.
// They take one multiply-add at a time, and keep several independent chains of them in flight.
#include <cmath>

#include "cpu/matrices/matrices.h"
#include "cpu/products/params.h"
#include "cpu/room.h"

namespace redux::cpu {
namespace {

template <class Element>
class Operands {
 public:
  using T = Register<Element>;

  Operands(const Product& p, void* const* buffers) : p_(p), buffers_(buffers) {}

  REDUX_INLINE Element* matrix(const Matrices& all, int64_t index) const {
    if (all.place < 0) return nullptr;
    return static_cast<Element*>(buffers_[all.place]) + all.offset(index, p_.inner);
  }

  // Scales a total, adds its bias if there is one, and rounds it.
  REDUX_INLINE Element finished(T total, const Element* bias) const {
    total *= T(p_.alpha);
    return converted<Element>(bias ? total + T(*bias) * T(p_.beta) : total);
  }

 private:
  const Product& p_;
  void* const* buffers_;
};

template <class Element>
REDUX_INLINE void multiply_tiny(const Product* product, void* const* buffers, int64_t begin,
                                int64_t end) {
  using T = Register<Element>;
  const Product p = *product;
  const Operands<Element> operands(p, buffers);
  for (int64_t index = begin; index < end; ++index) {
    const Element *left = operands.matrix(p.left, index), *right = operands.matrix(p.right, index);
    const Element* const bias = operands.matrix(p.bias, index);
    Element* const out = operands.matrix(p.out, index);
    for (int64_t i = 0; i < p.rows; ++i) {
      for (int64_t j = 0; j < p.columns; ++j) {
        const Element *a = left + i * p.left.row_stride, *b = right + j * p.right.column_stride;
        T total = 0;
        for (int64_t k = 0; k < p.depth; ++k)
          total = std::fma(T(a[k * p.left.column_stride]), T(b[k * p.right.row_stride]), total);
        out[i * p.out.row_stride + j * p.out.column_stride] = operands.finished(
            total, bias ? bias + i * p.bias.row_stride + j * p.bias.column_stride : nullptr);
      }
    }
  }
}

template <class Element>
const char* run_tiny(const Product& p, void* const* buffers) {
  const auto loop = vectorized<multiply_tiny<Element>>();
  return parallel_for(p.outer * p.inner, p.rows * p.columns * (p.depth + 1),
                      [&](int64_t begin, int64_t end) { loop(&p, buffers, begin, end); });
}

// A chain is one run of one dot product. So many hide the latency of a multiply-add. Runs start in
// the same set of the cache, so more would evict each other.
constexpr int kChains = 4;
// Elements of a chain that are converted at a time. Rows this far apart use different cache sets.
constexpr int kPiece = 1024, kPitch = kPiece + 16;

// The next elements of each chain's left and right factor: where they lie, or else in `staged`.
template <class T>
struct Pieces {
  const T* factors[2][kChains];
  T staged[2][kChains][kPitch];
};

template <class T>
REDUX_INLINE void advance_chains(const Pieces<T>* pieces, int length, T* totals) {
  static_assert(kChains == 4);  // In an array, the compiler would pack the sums into integers.
  T a = totals[0], b = totals[1], c = totals[2], d = totals[3];
  const auto &left = pieces->factors[0], &right = pieces->factors[1];
  for (int k = 0; k < length; ++k) {
    a = std::fma(left[0][k], right[0][k], a), b = std::fma(left[1][k], right[1][k], b);
    c = std::fma(left[2][k], right[2][k], c), d = std::fma(left[3][k], right[3][k], d);
  }
  totals[0] = a, totals[1] = b, totals[2] = c, totals[3] = d;
}

template <class Element>
const char* run_dots(const Product& p, void* const* buffers) {
  using T = Register<Element>;
  const Operands<Element> operands(p, buffers);
  const int64_t runs = ceil_div(p.depth, kRun), chains = p.outer * p.inner * runs;
  const int64_t longest = std::min(p.depth, kRun);
  const auto totals = allocate<T>(round_up(chains, kChains));
  if (!totals) return kOutOfHostMemory;
  const auto advance = vectorized<advance_chains<T>>();

  const auto take_chains = [&](int64_t task, Pieces<T>* pieces) {
    T* const own = &totals[task * kChains];
    std::fill_n(own, kChains, T(0));
    for (int64_t at = 0; at < longest; at += kPiece) {
      const int length = std::min<int64_t>(kPiece, longest - at);
      for (int c = 0; c < kChains; ++c) {
        const int64_t chain = task * kChains + c, start = chain % runs * kRun + at;
        const int count = chain < chains ? std::clamp<int64_t>(p.depth - start, 0, length) : 0;
        const auto stage = [&](const Matrices& all, int64_t stride, T* to, T padding) -> const T* {
          if (count) {
            Element* const first = operands.matrix(all, chain / runs) + start * stride;
            if constexpr (std::is_same_v<Element, T>) {
              if (stride == 1 && count == length) return first;
            }
            copy({first, p.element, 0, stride}, view_of(to, kPitch), 1, count);
          }
          std::fill(to + count, to + length, padding);
          return to;
        };
        // The padding's product is -0.0, and adding that changes no bit.
        pieces->factors[0][c] = stage(p.left, p.left.column_stride, pieces->staged[0][c], -0.0);
        pieces->factors[1][c] = stage(p.right, p.right.row_stride, pieces->staged[1][c], 0.0);
      }
      advance(pieces, length, own);
    }
  };
  if (const char* error = for_each_task<Pieces<T>>(ceil_div<int64_t>(chains, kChains),
                                                   kChains * longest, 1, take_chains))
    return error;

  for (int64_t index = 0; index < p.outer * p.inner; ++index) {
    T total = totals[index * runs];
    for (int64_t run = 1; run < runs; ++run) total += totals[index * runs + run];
    *operands.matrix(p.out, index) = operands.finished(total, operands.matrix(p.bias, index));
  }
  return nullptr;
}

template <bool kDots>
const char* run_few_results(const ProductParams& params, void* const* buffers, void*) {
  return visit_scalar(params.product.element, [&](auto element) -> const char* {
    using Element = typename decltype(element)::type;
    if constexpr (kIsFloat<Element>)
      return (kDots ? run_dots<Element> : run_tiny<Element>)(params.product, buffers);
    return kOutOfDate;
  });
}

const RegisterLauncher tiny("tiny_products", unpacking<ProductParams, run_few_results<false>>);
const RegisterLauncher dots("dot_products", unpacking<ProductParams, run_few_results<true>>);

}  // namespace
}  // namespace redux::cpu
