// Where a sequence lies in the tensors, whether it is padded, packed or paged. The rest of
// attention numbers queries and keys from the start of their sequence, and asks `Rows` for their
// addresses.
#pragma once

#include <algorithm>

#include "cpu/attention/params.h"
#include "cpu/convert.h"

namespace redux::cpu {

// The numbers from `first` up to `end`, of keys or of queries.
struct Range {
  int64_t first, end;

  bool is_empty() const { return end <= first; }
  int64_t size() const { return std::max<int64_t>(end - first, 0); }
  Range intersection(Range other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  // Returns the part of at most `count` numbers that begins at `start`.
  Range part(int64_t start, int64_t count) const { return {start, std::min(start + count, end)}; }
  // Extends the range so that it covers `other` too.
  void include(Range other) {
    if (other.is_empty()) return;
    *this = is_empty() ? other : Range{std::min(first, other.first), std::max(end, other.end)};
  }
};

// An array of int32 or int64.
struct Indices {
  const void* data;
  Scalar element;

  int64_t operator[](int64_t i) const {
    if (element == Scalar::kI32) return static_cast<const int32_t*>(data)[i];
    return static_cast<const int64_t*>(data)[i];
  }
};

// The pages that hold one sequence's keys. `size` is 0 if its keys are not paged.
struct Pages {
  Indices table;
  int64_t first_entry, size;

  // Returns where the sequence's page of this number lies in the pool.
  int64_t operator[](int64_t page) const { return table[first_entry + page]; }
};

struct Sequence {
  int64_t batch;  // Its element of the batch, which is 0 if it is packed.
  int64_t first_query, queries;
  int64_t first_key, keys;  // With pages, `first_key` is 0.
  Pages pages;
};

// The rows of one head of one sequence, in one tensor.
class Rows {
 public:
  // The head starts `offset` elements after `data`. With pages, that is its place in page 0.
  Rows(void* data, Scalar element, int64_t offset, const Strides& strides, const Pages& pages)
      : element(element),
        start_(static_cast<char*>(data) + offset * size_of(element)),
        row_bytes_(strides.row * size_of(element)),
        page_bytes_(strides.batch * size_of(element)),
        pages_(pages) {}

  void* address_of(int64_t row) const {
    if (!pages_.size) return start_ + row * row_bytes_;
    return start_ + pages_[row / pages_.size] * page_bytes_ + row % pages_.size * row_bytes_;
  }

  // Writes the address of each of `rows`. It divides only once for each page.
  void list_addresses(Range rows, const void** addresses) const {
    for (int64_t row = rows.first; row < rows.end;) {
      const int64_t end = pages_.size ? (row / pages_.size + 1) * pages_.size : rows.end;
      const int64_t count = std::min(end, rows.end) - row, row_bytes = row_bytes_;
      const char* const first = static_cast<const char*>(address_of(row));
      for (int64_t i = 0; i < count; ++i) addresses[i] = first + i * row_bytes;
      row += count, addresses += count;
    }
  }

  const Scalar element;

 private:
  char* start_;
  int64_t row_bytes_, page_bytes_;
  Pages pages_;
};

}  // namespace redux::cpu
