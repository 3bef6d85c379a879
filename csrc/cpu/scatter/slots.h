// Reads a line of an index, and numbers the destinations that it names, in memory that grows only
// with the line. params.h defines entries and destinations.
#pragma once

#include <algorithm>

#include "common/basics.h"

namespace redux::cpu {

// One line of an int32 or int64 index.
struct IndexLine {
  const void* data;
  Scalar dtype;
  int64_t first, stride;  // In elements, from `data`.
  int64_t wrap;           // This is added to a negative index.

  // Calls `visit(entry, destination)` for the first `count` entries, in a loop with no branch.
  template <class Visit>
  REDUX_INLINE void for_each(int64_t count, Visit visit) const {
    const auto loop = [&, stride = stride, wrap = wrap](const auto* elements) {
      for (int64_t entry = 0; entry < count; ++entry) {
        const int64_t index = elements[entry * stride];
        visit(entry, index + ((index >> 63) & wrap));
      }
    };
    if (dtype == Scalar::kI64) return loop(static_cast<const int64_t*>(data) + first);
    loop(static_cast<const int32_t*>(data) + first);
  }
};

// Gives each destination of a line a slot. Where there are few destinations, that is the
// destination itself. Otherwise it is a position in a hash table with linear probing.
class Slots {
 public:
  Slots(int64_t destinations, int64_t entries)
      : is_hashed_(destinations > 4 * entries),
        hash_bits_(64 - __builtin_clzll(entries + entries / 2)),
        count_(is_hashed_ ? int64_t(1) << hash_bits_ : destinations) {}

  int64_t count() const { return count_; }

  // Returns how many int64 `start_line` needs.
  int64_t scratch_size() const { return is_hashed_ ? count_ : 0; }

  // Forgets the previous line, and keeps this one's hash table in `scratch`.
  REDUX_INLINE void start_line(int64_t* scratch) {
    owners_ = scratch;
    std::fill_n(owners_, scratch_size(), kFree);
  }

  // Returns a destination's slot, and claims one if it has none. Even a destination that is out of
  // range gets a valid slot.
  REDUX_INLINE int64_t slot_of(int64_t destination) const {
    if (!is_hashed_) return std::min<uint64_t>(destination, count_ - 1);
    int64_t slot = (uint64_t(destination) * kGoldenRatio) >> (64 - hash_bits_);
    while (owners_[slot] != kFree && owners_[slot] != destination) slot = (slot + 1) & (count_ - 1);
    owners_[slot] = destination;
    return slot;
  }

 private:
  static constexpr int64_t kFree = -1;
  static constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;  // For Fibonacci hashing.
  bool is_hashed_;
  int hash_bits_;
  int64_t count_;
  int64_t* owners_ = nullptr;  // The destination that has claimed each slot.
};

}  // namespace redux::cpu
