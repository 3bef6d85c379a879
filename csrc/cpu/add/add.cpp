// The elementwise sum of two tensors with any strides.
//
// The tensors are seen with four dims (common/add_geometry.h). A row runs along dim 0, which is the
// fastest in memory. A task is up to kTaskLength elements of one row, and the tasks are divided
// among the threads.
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
  // `out` either is exactly one of the inputs or overlaps neither, so no iteration depends on
  // another.
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    out[i * out_stride] = add_elements(left[i * left_stride], right[i * right_stride]);
  }
}

#ifdef REDUX_F16C
REDUX_F16C inline void add_halves(const Half* left, const Half* right, Half* out, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8)
    narrow_eight(widen_eight(left + i) + widen_eight(right + i), out + i);
  for (; i < count; ++i) out[i] = add_elements(left[i], right[i]);
}
#endif

// Adds `count` elements of one row. The usual strides are passed on as constants, which lets the
// compiler use whole vectors.
template <class T>
REDUX_INLINE void add_range(const T* left, const T* right, T* out, const AddGeometry* geometry,
                            int64_t count) {
  const int64_t left_stride = geometry->left_strides[0], right_stride = geometry->right_strides[0];
  const int64_t out_stride = geometry->out_strides[0];
  const auto strides_are = [&](int64_t of_left, int64_t of_right) {
    return left_stride == of_left && right_stride == of_right && out_stride == 1;
  };
#ifdef REDUX_F16C
  if constexpr (std::is_same_v<T, Half>) {
    if (strides_are(1, 1) && has_f16c()) return add_halves(left, right, out, count);
  }
#endif
  if (strides_are(1, 1)) return add_strided(left, 1, right, 1, out, 1, count);
  if (strides_are(1, 0)) return add_strided(left, 1, right, 0, out, 1, count);
  if (strides_are(0, 1)) return add_strided(left, 0, right, 1, out, 1, count);
  add_strided(left, left_stride, right, right_stride, out, out_stride, count);
}

// Adds the whole tensors, which must not be empty. Returns null, or an error message.
template <class T>
const char* add_all(const AddGeometry& geometry, const T* left, const T* right, T* out) {
  const auto add = vectorized<add_range<T>>();
  const int64_t* const sizes = geometry.sizes;
  const int64_t tasks_per_row = ceil_div(sizes[0], kTaskLength);
  const int64_t tasks = tasks_per_row * sizes[1] * sizes[2] * sizes[3];
  return parallel_for(tasks, std::min(sizes[0], kTaskLength), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % tasks_per_row * kTaskLength;
      int64_t left_offset = first * geometry.left_strides[0];
      int64_t right_offset = first * geometry.right_strides[0];
      int64_t out_offset = first * geometry.out_strides[0];
      // Split the row's number into its coordinates along dims 1 to 3. With sizes of 4, 5 and 6
      // there, row 27 is at (3, 1, 1). Once `row` is 0, the remaining coordinates are 0 too.
      for (int64_t dim = 1, row = task / tasks_per_row; row > 0; row /= sizes[dim], ++dim) {
        const int64_t coordinate = row % sizes[dim];
        left_offset += coordinate * geometry.left_strides[dim];
        right_offset += coordinate * geometry.right_strides[dim];
        out_offset += coordinate * geometry.out_strides[dim];
      }
      const int64_t count = std::min(kTaskLength, sizes[0] - first);
      add(left + left_offset, right + right_offset, out + out_offset, &geometry, count);
    }
  });
}

// The buffers are the two inputs and the result.
const char* run_add(const AddParams& params, void* const* buffers, void* /*stream*/) {
  return visit_scalar(params.element, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return add_all(params.geometry, static_cast<const T*>(buffers[0]),
                   static_cast<const T*>(buffers[1]), static_cast<T*>(buffers[2]));
  });
}

const RegisterLauncher launcher("add", unpacking<AddParams, run_add>);

}  // namespace
}  // namespace redux::cpu
