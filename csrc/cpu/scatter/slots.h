// Reads one line of a scatter's index, and maps the destinations that it names to small integers.
//
// An entry is one element of the index, its destination is the position in the target that it
// names, and a line is the entries along the scattered dim. The memory that is needed is
// proportional to the number of entries, however large the target is.
#pragma once

#include <algorithm>

#include "common/basics.h"

namespace redux::cpu {

// One line of an int32 or int64 index.
struct IndexLine {
  const void* data;
  Scalar dtype;
  int64_t first, stride;      // In elements, from `data`.
  int64_t added_if_negative;  // The target's size if negative indices count from its end, else 0.

  // Calls `visit(entry, destination)` for the first `count` entries, in a loop with no branch.
  // `index >> 63` has every bit set for a negative index, and is 0 otherwise.
  template <class Visit>
  REDUX_INLINE void for_each(int64_t count, Visit visit) const {
    const auto loop = [&, stride = stride,
                       added_if_negative = added_if_negative](const auto* elements) {
      for (int64_t entry = 0; entry < count; ++entry) {
        const int64_t index = elements[entry * stride];
        visit(entry, index + ((index >> 63) & added_if_negative));
      }
    };
    if (dtype == Scalar::kI64) return loop(static_cast<const int64_t*>(data) + first);
    loop(static_cast<const int32_t*>(data) + first);
  }
};

// Gives each destination of a line a slot, which is an integer in [0, count()) that callers use to
// index their own tables. With at most four destinations per entry, the slot is the destination
// itself. Otherwise it is a position in a hash table with linear probing. The table's size is the
// least power of two above 1.5 times the entries, such as 256 for 100, so it never fills up.
class Slots {
 public:
  // Both numbers must be at least 1, and __builtin_clzll(0) is undefined. Python launches no kernel
  // for an empty index.
  Slots(int64_t destinations, int64_t entries)
      : is_hashed_(destinations > 4 * entries),
        hash_bits_(64 - __builtin_clzll(entries + entries / 2)),
        count_(is_hashed_ ? int64_t(1) << hash_bits_ : destinations) {}

  int64_t count() const { return count_; }

  // Returns the number of int64 elements that `start_line` needs in `scratch`.
  int64_t scratch_size() const { return is_hashed_ ? count_ : 0; }

  // Forgets the previous line, and keeps the next line's hash table in `scratch`. This must be
  // called before `slot_of`.
  REDUX_INLINE void start_line(int64_t* scratch) {
    owners_ = scratch;
    std::fill_n(owners_, scratch_size(), kFree);
  }

  // Returns a destination's slot, and claims one if it has none. Even a destination that is out of
  // range gets a valid slot. The method is const because the table that it writes is in the
  // caller's memory.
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
