// Between a strip of a tensor's columns and rows of floats.
#pragma once

#include "common/rows/problem.h"
#include "cpu/blocks.h"
#include "cpu/convert.h"

namespace redux::cpu {

constexpr int64_t kNarrowestStrip = 16, kWidestStrip = 64;

struct Columns {
  const rows::Rows& p;
  int64_t first, count;

  template <class Real>
  void gather(const void* tensor, Real* rows, int64_t stride) const {
    for_each_patch(static_cast<const char*>(tensor), p.element, [&](const char* from, Patch patch) {
      Real values[kPatch];
      load_floats(from, p.element, patch.lines * patch.width, values);
      patch.for_each(stride, [&](int64_t in_rows, int64_t at) { rows[in_rows] = values[at]; });
    });
  }

  template <class Real>
  void scatter(const Real* rows, int64_t stride, void* tensor) const {
    for_each_patch(static_cast<char*>(tensor), p.result, [&](char* to, Patch patch) {
      Real values[kPatch];
      patch.for_each(stride, [&](int64_t in_rows, int64_t at) { values[at] = rows[in_rows]; });
      store_floats(values, p.result, patch.lines * patch.width, to);
    });
  }

 private:
  static constexpr int64_t kPatch = 1024;

  // Contiguous in the tensor: a line across some columns, or several lines across all.
  struct Patch {
    int64_t column, width, line, lines;

    template <class Visit>
    void for_each(int64_t stride, Visit visit) const {
      const int64_t corner = column * stride + line;
      for (int64_t i = 0; lines == 1 && i < width; ++i) visit(corner + i * stride, i);
      for (int64_t i = 0; lines > 1 && i < width; ++i) {
        for (int64_t j = 0; j < lines; ++j) visit(corner + i * stride + j, j * width + i);
      }
    }
  };

  template <class Byte, class Visit>
  void for_each_patch(Byte* tensor, Scalar dtype, Visit visit) const {
    const int64_t size = size_of(dtype);
    for (int64_t column = 0, width; column < count; column += width) {
      const int64_t outer = (first + column) / p.inner, inner = (first + column) % p.inner;
      width = std::min(count - column, p.inner - inner);
      const int64_t lines = width == p.inner ? kPatch / width : 1;
      for (int64_t line = 0; line < p.length; line += lines) {
        Byte* const address = tensor + ((outer * p.length + line) * p.inner + inner) * size;
        // The processor's own prefetcher does not follow a stride from page to page.
        for (int64_t at = 0; at < width * size; at += 64)
          __builtin_prefetch(address + 8 * p.inner * size + at);
        visit(address, Patch{column, width, line, std::min(lines, p.length - line)});
      }
    }
  }
};

}  // namespace redux::cpu
