// Between a strip of a tensor's columns and rows of floats.
#pragma once

#include "common/rows/problem.h"
#include "cpu/rows/convert.h"

namespace redux::cpu {

constexpr int64_t kWidestStrip = 64;

struct Columns {
  const rows::Rows& p;
  int64_t first, count;

  void gather(const void* tensor, float* rows, int64_t stride) const {
    for_each_line(p.element, [&](int64_t bytes, int64_t column, int64_t width, int64_t along) {
      float line[kWidestStrip], *const to = rows + column * stride + along;
      const char* const from = static_cast<const char*>(tensor) + bytes;
      prefetch_below(from, p.element);
      load_floats(from, p.element, width, line);
      for (int64_t i = 0; i < width; ++i) to[i * stride] = line[i];
    });
  }

  void scatter(const float* rows, int64_t stride, void* tensor) const {
    for_each_line(p.result, [&](int64_t bytes, int64_t column, int64_t width, int64_t along) {
      float line[kWidestStrip];
      char* const to = static_cast<char*>(tensor) + bytes;
      prefetch_below(to, p.result);
      for (int64_t i = 0; i < width; ++i) line[i] = rows[(column + i) * stride + along];
      store_floats(line, p.result, width, to);
    });
  }

 private:
  // The processor's own prefetcher does not follow a stride from page to page.
  void prefetch_below(const char* line, Scalar dtype) const {
    for (int64_t at = 0; at < count * size_of(dtype); at += 64)
      __builtin_prefetch(line + 8 * p.inner * size_of(dtype) + at);
  }

  // A line is contiguous: one element from each of `width` columns.
  template <class Visit>
  void for_each_line(Scalar dtype, Visit visit) const {
    for (int64_t column = 0, width; column < count; column += width) {
      const int64_t outer = (first + column) / p.inner, inner = (first + column) % p.inner;
      width = std::min(count - column, p.inner - inner);
      for (int64_t along = 0; along < p.length; ++along) {
        visit(((outer * p.length + along) * p.inner + inner) * size_of(dtype), column, width,
              along);
      }
    }
  }
};

}  // namespace redux::cpu
