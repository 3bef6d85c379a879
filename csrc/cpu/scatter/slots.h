// Numbers the places that a line of an index names, in memory that grows only with the line.
#pragma once

#include <algorithm>

#include "common/basics.h"

namespace redux::cpu {

// One line of an int32 or int64 index. A negative element counts from `wrap`.
struct IndexLine {
  const void* data;
  Scalar dtype;
  int64_t first, stride, wrap;

  REDUX_INLINE int64_t operator[](int64_t entry) const {
    const int64_t at = first + entry * stride;
    const int64_t index = dtype == Scalar::kI64 ? static_cast<const int64_t*>(data)[at]
                                                : static_cast<const int32_t*>(data)[at];
    return index < 0 ? index + wrap : index;
  }

  // Calls `visit(entry, place)` for the first `count` entries.
  template <class Visit>
  REDUX_INLINE void for_each(int64_t count, Visit visit) const {
    const auto loop = [&, step = stride, size = wrap](const auto* index) {
      for (int64_t entry = 0; entry < count; ++entry) {
        const int64_t place = index[entry * step];
        visit(entry, place + (place >> 63 & size));
      }
    };
    if (dtype == Scalar::kI64) return loop(static_cast<const int64_t*>(data) + first);
    loop(static_cast<const int32_t*>(data) + first);
  }
};

// Gives each place a slot. Where there are few places that is the place itself, and otherwise a
// position in a hash table.
class Slots {
 public:
  Slots(int64_t places, int64_t entries)
      : is_hashed_(places > 4 * entries),
        bits_(64 - __builtin_clzll(entries + entries / 2)),
        count_(is_hashed_ ? int64_t(1) << bits_ : places) {}

  int64_t count() const { return count_; }
  // The numbers that `start_line` needs.
  int64_t room() const { return is_hashed_ ? count_ : 0; }

  REDUX_INLINE void start_line(int64_t* room) {
    owners_ = room;
    std::fill_n(owners_, this->room(), kFree);
  }

  // A place that is out of range gets some slot.
  REDUX_INLINE int64_t slot_of(int64_t place) const {
    if (!is_hashed_) return std::min<uint64_t>(place, count_ - 1);
    int64_t slot = uint64_t(place) * 0x9E3779B97F4A7C15 >> (64 - bits_);
    while (owners_[slot] != kFree && owners_[slot] != place) slot = (slot + 1) & (count_ - 1);
    owners_[slot] = place;
    return slot;
  }

 private:
  static constexpr int64_t kFree = -1;
  bool is_hashed_;
  int bits_;
  int64_t count_, *owners_ = nullptr;
};

}  // namespace redux::cpu
