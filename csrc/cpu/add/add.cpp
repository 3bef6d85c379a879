#include <algorithm>

#include "common/scalars.h"
#include "cpu/add/params.h"
#include "cpu/halves.h"
#include "cpu/parallel.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

constexpr int64_t kTaskLength = 1 << 14;

template <class T>
REDUX_INLINE void add_strided(const T* left, int64_t left_stride, const T* right,
                              int64_t right_stride, T* out, int64_t out_stride, int64_t count) {
  // `out` is exactly an input or apart from both, so no iteration depends on another.
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    out[i * out_stride] = add_elements(left[i * left_stride], right[i * right_stride]);
  }
}

#ifdef REDUX_CONVERTS_HALVES
REDUX_CONVERTS_HALVES inline void add_halves(const Half* left, const Half* right, Half* out,
                                             int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 sums = widen_eight(left + i) + widen_eight(right + i);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i),
                     _mm256_cvtps_ph(sums, _MM_FROUND_TO_NEAREST_INT));
  }
  for (; i < count; ++i) out[i] = add_elements(left[i], right[i]);
}
#endif

template <class T>
REDUX_INLINE void add_range(const T* left, const T* right, T* out, const AddGeometry* g,
                            int64_t count) {
  const int64_t a = g->left_strides[0], b = g->right_strides[0], c = g->out_strides[0];
#ifdef REDUX_CONVERTS_HALVES
  if constexpr (std::is_same_v<T, Half>) {
    if (a == 1 && b == 1 && c == 1 && converts_halves()) return add_halves(left, right, out, count);
  }
#endif
  if (a == 1 && b == 1 && c == 1) return add_strided(left, 1, right, 1, out, 1, count);
  if (a == 1 && b == 0 && c == 1) return add_strided(left, 1, right, 0, out, 1, count);
  if (a == 0 && b == 1 && c == 1) return add_strided(left, 0, right, 1, out, 1, count);
  add_strided(left, a, right, b, out, c, count);
}

template <class T>
const char* add_all(const AddGeometry& g, const T* left, const T* right, T* out) {
  const auto add = vectorized<add_range<T>>();
  const int64_t tasks_per_row = ceil_div(g.sizes[0], kTaskLength);
  const int64_t tasks = tasks_per_row * g.sizes[1] * g.sizes[2] * g.sizes[3];
  return parallel_for(tasks, std::min(g.sizes[0], kTaskLength), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % tasks_per_row * kTaskLength;
      int64_t a = first * g.left_strides[0], b = first * g.right_strides[0];
      int64_t c = first * g.out_strides[0];
      int64_t rest = task / tasks_per_row;
      for (int dim = 1; rest > 0; rest /= g.sizes[dim++]) {
        const int64_t place = rest % g.sizes[dim];
        a += place * g.left_strides[dim];
        b += place * g.right_strides[dim];
        c += place * g.out_strides[dim];
      }
      add(left + a, right + b, out + c, &g, std::min(kTaskLength, g.sizes[0] - first));
    }
  });
}

const char* run_add(const AddParams& p, void* const* buffers, void*) {
  return visit_scalar(p.element, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return add_all(p.geometry, static_cast<const T*>(buffers[0]), static_cast<const T*>(buffers[1]),
                   static_cast<T*>(buffers[2]));
  });
}

const RegisterLauncher launcher("add", unpacking<AddParams, run_add>);

}  // namespace
}  // namespace redux::cpu
