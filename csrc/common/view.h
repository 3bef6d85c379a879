// A reduction's layout as the caller has it, for the launchers that plan for themselves.
#pragma once

#include <algorithm>

#include "common/basics.h"

namespace redux {

constexpr int kMaxViewDims = 8;

// Strides count elements. The result is contiguous.
struct View {
  int64_t rank;
  int64_t reduced;  // A bit for each dim.
  int64_t sizes[kMaxViewDims], strides[kMaxViewDims];
};

// A launcher of views has a companion that takes the same parameters and launches nothing. To
// buffers[0] it writes an int64_t: the scratch memory that the call needs, or this.
constexpr int64_t kCannotTakeView = -1;

struct Dim {
  int64_t size, stride, out_stride;
};

// Fastest first, with no dim of size 1.
struct Dims {
  int count = 0;
  Dim dims[kMaxViewDims];

  Dim* begin() { return dims; }
  Dim* end() { return dims + count; }
  Dim operator[](int at) const { return at < count ? dims[at] : Dim{1, 0, 0}; }

  int64_t elements(int first_dims = kMaxViewDims) const {
    int64_t product = 1;
    for (int at = 0; at < smaller(count, first_dims); ++at) product *= dims[at].size;
    return product;
  }

  void sort_by_stride() {
    for (Dim* next = begin(); next != end(); ++next) {
      const auto is_faster = [](const Dim& a, const Dim& b) { return a.stride < b.stride; };
      std::rotate(std::upper_bound(begin(), next, *next, is_faster), next, next + 1);
    }
  }

  Dims merged() const {
    Dims result;
    for (int at = 0; at < count; ++at) {
      const Dim dim = dims[at], last = result.count ? result[result.count - 1] : Dim{0, 0, 0};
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
  Dims reduced;  // In the row's order, unless any will do.
};

inline Collapsed collapse(const View& view, bool any_order) {
  Dims kept, reduced;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    if (view.sizes[dim] == 1) continue;
    const bool is_kept = !(view.reduced >> dim & 1);
    Dims& dims = is_kept ? kept : reduced;
    dims.dims[dims.count] = {view.sizes[dim], view.strides[dim], is_kept ? kept.elements() : 0};
    ++dims.count;
  }
  kept.sort_by_stride();
  if (any_order) reduced.sort_by_stride();
  return {kept.merged(), reduced.merged()};
}

}  // namespace redux
