// Reduces groups of consecutive rows, which may be reached through an order. Threads first share
// the whole chunks of all groups, of which at most one starts in each aligned window of a chunk's
// length; then what is left of each group.
#include <cstring>

#include "cpu/groups/params.h"
#include "cpu/reduce/loops.h"
#include "cpu/room.h"

namespace redux::cpu {
namespace {

constexpr int64_t kWidestBand = 2048, kLevels = 16, kGroupsPerTask = 256, kRowsAhead = 12;

class Segments {
 public:
  Segments(const GroupParams& p, void* const* buffers)
      : p_(p),
        l_(p.lines),
        loops_(find_loops(p.recipe)),
        input_(static_cast<const char*>(buffers[0])),
        offsets_(static_cast<const int64_t*>(buffers[1])),
        order_(static_cast<const int64_t*>(buffers[2])),
        out_(buffers[3]),
        bands_(l_, p.wide ? kWidestBand : 1),
        slot_(bands_.width * loops_.acc_size),
        windows_(l_.length / kChunk),
        chunks_(allocate<char>(bands_.count * windows_ * slot_)) {
    // The 2-norm of one element is its size, even where its square is out of range.
    alone_ = p.recipe;
    if (alone_.lift == Lift::kSquare) alone_.lift = Lift::kAbs, alone_.finish = Finish::kNone;
    lift_alone_ = find_loops(alone_).lift;
  }

  const char* run() const {
    if (loops_.lift == nullptr) return kOutOfDate;
    if (!chunks_) return kOutOfHostMemory;
    const int64_t room = (kGroupsPerTask + kLevels) * slot_ + (p_.wide ? 0 : 3 * kChunk * 8);
    const char* error = for_each_task<char>(
        bands_.count * windows_, kChunk * bands_.width, room,
        [&](int64_t task, char* room) { reduce_window(task / windows_, task % windows_, room); });
    if (error) return error;
    const int64_t per_task =
        std::clamp<int64_t>(p_.groups / (4 * thread_count()), 1, kGroupsPerTask);
    const int64_t tasks = ceil_div(p_.groups, per_task), rows = per_task + l_.length / tasks;
    return for_each_task<char>(
        bands_.count * tasks, rows * bands_.width, room, [&](int64_t task, char* room) {
          const int64_t first = task % tasks * per_task;
          reduce_groups(task / tasks, first, std::min(first + per_task, p_.groups), room);
        });
  }

 private:
  char* chunk_total(int64_t band, int64_t first) const {
    return &chunks_[(band * windows_ + first / kChunk) * slot_];
  }

  const char* row(const Band& band, int64_t place) const {
    const int64_t offset = band.input_offset(l_) + (order_ ? order_[place] : place) * l_.stride;
    return input_ + offset * loops_.element_size;
  }

  void reduce_window(int64_t band, int64_t window, char* room) const {
    const int64_t place = (window + 1) * kChunk - 1;
    const int64_t* end = std::upper_bound(offsets_, offsets_ + p_.groups + 1, place);
    if (end == offsets_ || end > offsets_ + p_.groups) return;
    const int64_t first = place - (place - end[-1]) % kChunk;
    if (first + kChunk > *end) return;
    reduce_tree(bands_[band], first, kChunk, room);
    std::memcpy(chunk_total(band, first), room, slot_);
  }

  void reduce_groups(int64_t index, int64_t begin, int64_t end, char* room) const {
    const Band band = bands_[index];
    const int64_t out = band.out_offset(l_, p_.groups);
    // Single values are stored all at once, unless that takes each group's length.
    const bool together = band.width == 1 && p_.recipe.finish == Finish::kNone;
    char* total = room;
    for (int64_t group = begin; group < end; ++group, total += together * slot_) {
      const int64_t first = offsets_[group], length = offsets_[group + 1] - first;
      if (length == 0) {
        loops_.lift({reinterpret_cast<const char*>(&loops_.padding), band.width, 0}, total);
      } else if (length == 1) {
        lift_alone_({row(band, first), band.width, 1}, total);
      } else if (length < kChunk) {
        reduce_tree(band, first, length, total);
      } else {
        std::memcpy(total, chunk_total(index, first), slot_);
        for (int64_t at = kChunk; at < length; at += kChunk) {
          const bool is_whole = at + kChunk <= length;
          if (!is_whole) reduce_tree(band, first + at, length - at, total + slot_);
          loops_.merge(is_whole ? chunk_total(index, first + at) : total + slot_, band.width,
                       total);
        }
      }
      const Recipe* recipe = length == 1 ? &alone_ : &p_.recipe;
      if (!together)
        loops_.store(total, band.width, out_, out + group * l_.inner, 1, recipe, length);
    }
    if (together)
      loops_.store(room, end - begin, out_, out + begin * l_.inner, l_.inner, &p_.recipe, 0);
  }

  // Leaves the total at the start of `room`, and overwrites what follows.
  void reduce_tree(const Band& band, int64_t first, int64_t count, char* room) const {
    p_.wide ? across_rows(band, first, count, room) : along_line(band, first, count, room);
  }

  void across_rows(const Band& band, int64_t first, int64_t count, char* room) const {
    if (count == 4 && !order_)
      return loops_.lift_fours({row(band, first), band.width, 1}, l_.stride, room);
    if (count == 1) {
      if (order_ && first + kRowsAhead < l_.length) {
        const char* const ahead = row(band, first + kRowsAhead);
        for (int64_t at = 0; at < std::min<int64_t>(band.width * loops_.element_size, 512);
             at += 64) {
          __builtin_prefetch(ahead + at);
        }
      }
      return loops_.lift({row(band, first), band.width, 1}, room);
    }
    const int64_t left = left_subtree(count);
    across_rows(band, first, left, room);
    across_rows(band, first + left, count - left, room + slot_);
    loops_.merge(room + slot_, band.width, room);
  }

  void along_line(const Band& band, int64_t first, int64_t count, char* room) const {
    char *from = room, *to = room + kChunk * 8;
    Strip strip{row(band, first), count, l_.stride};
    if (order_) {
      strip.first = to + kChunk * 8, strip.stride = 1;
      visit_size([&](auto word) {
        auto* const gathered = reinterpret_cast<decltype(word)*>(to + kChunk * 8);
        for (int64_t i = 0; i < count; ++i)
          std::memcpy(gathered + i, row(band, first + i), sizeof(word));
      });
    }
    if (!loops_.ordered) return loops_.reduce_strip(strip, room);
    // Whole fours in one pass. The rest is one more leaf, whose own tree is over at most three.
    const int64_t fours = count / 4, rest = count % 4;
    loops_.lift_fours({strip.first, fours, 4 * strip.stride}, strip.stride, from);
    loops_.lift({strip.first + 4 * fours * strip.stride * loops_.element_size, rest, strip.stride},
                from + fours * slot_);
    for (int64_t i = 1; i < rest; ++i)
      loops_.merge(from + (fours + i) * slot_, 1, from + fours * slot_);
    for (int64_t left = fours + (rest > 0); left > 1; left = (left + 1) / 2, std::swap(from, to)) {
      loops_.halve(from, left, to);
    }
    if (from != room) std::memcpy(room, from, slot_);
  }

  template <class Visit>
  void visit_size(Visit visit) const {
    const int64_t size = loops_.element_size;
    size == 1   ? visit(int8_t())
    : size == 2 ? visit(int16_t())
    : size == 4 ? visit(int32_t())
                : visit(int64_t());
  }

  const GroupParams& p_;
  const Lines& l_;
  const Loops loops_;
  const char* input_;
  const int64_t *offsets_, *order_;
  void* out_;
  const Bands bands_;
  const int64_t slot_, windows_;
  const decltype(allocate<char>(0)) chunks_;
  Recipe alone_;
  decltype(Loops::lift) lift_alone_;
};

const char* run_segments(const GroupParams& params, void* const* buffers, void*) {
  return Segments(params, buffers).run();
}

const RegisterLauncher launcher("segments", unpacking<GroupParams, run_segments>);

}  // namespace
}  // namespace redux::cpu
