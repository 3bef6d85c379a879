// Lets the CPU's row operators, such as softmax, work over a dim that is not the last. The tensor
// is (outer, length, inner), and the operator runs down each column. A few columns at a time are
// transposed into contiguous rows. In this file:
//
//   outer    one (length, inner) matrix, tensor[o]
//   column   tensor[o, :, i], which has the number `o * inner + i`
//   section   tensor[o, position, :], which crosses all the columns of an outer
//   strip    the neighbouring columns that are transposed together
#pragma once

#include "common/rows/problem.h"
#include "cpu/blocks.h"
#include "cpu/convert.h"

namespace redux::cpu {

constexpr int64_t kMinStripColumns = 16, kMaxStripColumns = 64;

// A strip of `count` columns, starting at column `first`. It may span several outers, and has at
// most kMaxStripColumns columns.
struct ColumnStrip {
  const rows::Rows& rows;
  int64_t first, count;

  // Copies the columns of an input to rows of floats that lie `stride` apart.
  template <class Real>
  void gather(const void* tensor, Real* transposed, int64_t stride) const {
    const char* const bytes = static_cast<const char*>(tensor);
    for_each_patch(bytes, rows.element, [&](const char* from, Patch patch) {
      Real values[kPatchElements];
      load_floats(from, rows.element, patch.sections * patch.width, values);
      patch.for_each(stride, [&](int64_t in_rows, int64_t i) { transposed[in_rows] = values[i]; });
    });
  }

  // Copies such rows back, to the columns of the result.
  template <class Real>
  void scatter(const Real* transposed, int64_t stride, void* tensor) const {
    for_each_patch(static_cast<char*>(tensor), rows.result, [&](char* to, Patch patch) {
      Real values[kPatchElements];
      patch.for_each(stride, [&](int64_t in_rows, int64_t i) { values[i] = transposed[in_rows]; });
      store_floats(values, rows.result, patch.sections * patch.width, to);
    });
  }

 private:
  static constexpr int64_t kPatchElements = 1024;

  // A part of the strip that is contiguous in the tensor, and so is converted in one go. It is one
  // section across some of an outer's columns, or several sections across all of them.
  struct Patch {
    int64_t column, width, section, sections;

    // Calls `visit` with each element's index in the transposed rows, and its index in the patch.
    // The element in the patch's section j and column i is number `j * width + i` of the patch. It
    // belongs at position `section + j` of transposed row `column + i`.
    template <class Visit>
    void for_each(int64_t stride, Visit visit) const {
      const int64_t corner = column * stride + section;
      for (int64_t i = 0; sections == 1 && i < width; ++i) visit(corner + i * stride, i);
      for (int64_t i = 0; sections > 1 && i < width; ++i) {
        for (int64_t j = 0; j < sections; ++j) visit(corner + i * stride + j, j * width + i);
      }
    }
  };

  // Calls `visit(address, patch)` for patches that cover the strip.
  template <class Byte, class Visit>
  void for_each_patch(Byte* tensor, Scalar dtype, Visit visit) const {
    constexpr int64_t kCacheLineBytes = 64, kPrefetchSections = 8;
    const int64_t size = size_of(dtype);
    for (int64_t column = 0, width; column < count; column += width) {
      const int64_t outer = (first + column) / rows.inner, inner = (first + column) % rows.inner;
      width = std::min(count - column, rows.inner - inner);
      const int64_t sections = width == rows.inner ? kPatchElements / width : 1;
      for (int64_t section = 0; section < rows.length; section += sections) {
        Byte* const address =
            tensor + ((outer * rows.length + section) * rows.inner + inner) * size;
        // The processor's own prefetcher does not follow a stride from page to page.
        for (int64_t byte = 0; byte < width * size; byte += kCacheLineBytes)
          __builtin_prefetch(address + kPrefetchSections * rows.inner * size + byte);
        visit(address, Patch{column, width, section, std::min(sections, rows.length - section)});
      }
    }
  }
};

}  // namespace redux::cpu
