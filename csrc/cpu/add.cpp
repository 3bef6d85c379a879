#include <algorithm>

#include "common/scalars.h"
#include "cpu/halves.h"
#include "cpu/launch.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

constexpr int64_t kSegment = 1 << 14;

template <class T>
REDUX_INLINE void add_strided(const T* left, int64_t left_stride, const T* right,
                              int64_t right_stride, T* out, int64_t out_stride, int64_t count) {
  // `out` is exactly an input or apart from both, so no iteration depends on another.
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    out[i * out_stride] = add_elements(left[i * left_stride], right[i * right_stride]);
  }
}

template <class T>
REDUX_INLINE void add_segment(const T* left, const T* right, T* out, const AddGeometry* g,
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
Status add_all(const AddGeometry& g, const T* left, const T* right, T* out) {
  const auto add = vectorized<add_segment<T>>();
  const int64_t segments = ceil_div(g.sizes[0], kSegment);
  const int64_t tasks = segments * g.sizes[1] * g.sizes[2] * g.sizes[3];
  return parallel_for(tasks, std::min(g.sizes[0], kSegment), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % segments * kSegment;
      int64_t a = first * g.left_strides[0], b = first * g.right_strides[0];
      int64_t c = first * g.out_strides[0];
      int64_t rest = task / segments;
      for (int dim = 1; rest > 0; rest /= g.sizes[dim++]) {
        const int64_t place = rest % g.sizes[dim];
        a += place * g.left_strides[dim];
        b += place * g.right_strides[dim];
        c += place * g.out_strides[dim];
      }
      add(left + a, right + b, out + c, &g, std::min(kSegment, g.sizes[0] - first));
    }
  });
}

}  // namespace

Status run_add(const AddPlan& plan, const void* left, const void* right, void* out) {
  return visit_scalar(plan.element, [&](auto tag) -> Status {
    using T = typename decltype(tag)::type;
    return add_all(plan.geometry, static_cast<const T*>(left), static_cast<const T*>(right),
                   static_cast<T*>(out));
  });
}

}  // namespace redux::cpu
