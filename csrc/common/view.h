// A view is a reduction's layout as the caller has it: sizes, strides and the dims to reduce.
//
// Most launchers get a layout that Python has simplified. Those that take a view simplify it
// themselves, with `collapse`. That lets the C++ runtime run a new shape without entering Python.
#pragma once

#include <algorithm>

#include "common/basics.h"

namespace redux {

constexpr int kMaxViewDims = 8;

// Strides count elements. The result is contiguous.
struct View {
  int64_t rank;
  int64_t reduced;  // Bit d is set if dim d is reduced.
  int64_t sizes[kMaxViewDims], strides[kMaxViewDims];
};

// Each launcher that takes a view has a companion with the same parameters, which runs no kernel.
// It writes an int64_t to buffers[0]: the bytes of temporary (scratch) memory that the call needs,
// or kCannotTakeView if the kernel does not support the view.
constexpr int64_t kCannotTakeView = -1;

struct Dim {
  int64_t size, stride, out_stride;  // The `out_stride` of a reduced dim is 0.
};

// A list of dims, fastest first. Dims of size 1 are left out, and indexing past the end returns
// one.
struct Dims {
  int count = 0;
  Dim dims[kMaxViewDims];

  Dim* begin() { return dims; }
  Dim* end() { return dims + count; }
  Dim operator[](int index) const { return index < count ? dims[index] : Dim{1, 0, 0}; }

  // Returns the product of the sizes of the first `first_dims` dims.
  int64_t elements(int first_dims = kMaxViewDims) const {
    int64_t product = 1;
    for (int index = 0; index < smaller(count, first_dims); ++index) product *= dims[index].size;
    return product;
  }

  // A stable insertion sort. std::stable_sort would allocate memory.
  void sort_by_stride() {
    for (Dim* next = begin(); next != end(); ++next) {
      const auto is_faster = [](const Dim& a, const Dim& b) { return a.stride < b.stride; };
      std::rotate(std::upper_bound(begin(), next, *next, is_faster), next, next + 1);
    }
  }

  // Returns the list with neighbouring dims merged, wherever one stride can step through both.
  Dims merged() const {
    Dims result;
    for (int index = 0; index < count; ++index) {
      const Dim dim = dims[index], last = result.count ? result[result.count - 1] : Dim{0, 0, 0};
      const bool continues = result.count && dim.stride == last.size * last.stride &&
                             dim.out_stride == last.size * last.out_stride;
      if (continues) {
        result.dims[result.count - 1].size *= dim.size;
      } else {
        result.dims[result.count++] = dim;
      }
    }
    return result;
  }
};

struct Collapsed {
  Dims kept;     // In the order of the input's memory.
  Dims reduced;  // From the last dim to the first, or sorted by stride if `any_order` is set.
};

// Sorts a view's dims into kept and reduced ones, and merges all that it can. `any_order` says that
// the reduced dims may be reordered, since the result does not depend on their order. For example,
// a contiguous (2, 3, 4, 5) tensor that is reduced over its last two dims has one kept dim of size
// 6 and stride 20, and one reduced dim of size 20 and stride 1.
inline Collapsed collapse(const View& view, bool any_order) {
  Dims kept, reduced;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    if (view.sizes[dim] == 1) continue;
    const bool is_kept = !((view.reduced >> dim) & 1);
    Dims& dims = is_kept ? kept : reduced;
    dims.dims[dims.count] = {view.sizes[dim], view.strides[dim], is_kept ? kept.elements() : 0};
    ++dims.count;
  }
  kept.sort_by_stride();
  if (any_order) reduced.sort_by_stride();
  return {kept.merged(), reduced.merged()};
}

}  // namespace redux
