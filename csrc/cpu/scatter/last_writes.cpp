// For each entry of an index, finds the last entry of its line that has the same destination. If
// every entry of an overwriting scatter writes that last entry's value, the order of the writes
// does not matter. For example, the line {7, 2, 7, 5} gives {2, 1, 2, 3}.
//
// An entry is one element of the index, its destination is the position in the target that it
// names, and a line is the entries along the scattered dim. The lines are divided among the
// threads.
#include "cpu/scatter/params.h"
#include "cpu/scatter/slots.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

// The buffers are the index, and a contiguous int64 result of its shape.
const char* run_last_writes(const LastWritesParams& params, void* const* buffers,
                            void* /*stream*/) {
  const Lines& lines = params.lines;
  const Bands bands(lines, /*max_width=*/1);  // Each band is one line.
  const Slots empty_slots(params.destinations, lines.length);
  // A slot is a small integer that stands for a destination (slots.h). A thread's temporary memory
  // holds the last entry of each slot, followed by the hash table that assigns the slots.
  const auto work = [&](int64_t begin, int64_t end, int64_t* last_entries) {
    Slots slots = empty_slots;
    for (int64_t line = begin; line < end; ++line) {
      const IndexLine index{buffers[0], params.index_element, bands[line].input_offset(lines),
                            lines.stride, /*added_if_negative=*/params.destinations};
      auto* const out =
          static_cast<int64_t*>(buffers[1]) + bands[line].out_offset(lines, lines.length);
      slots.start_line(last_entries + slots.count());
      // Between the two passes, `out` keeps each entry's slot.
      index.for_each(lines.length, [&](int64_t entry, int64_t destination) {
        const int64_t slot = slots.slot_of(destination);
        out[entry * lines.inner] = slot;
        last_entries[slot] = entry;
      });
      for (int64_t entry = 0; entry < lines.length; ++entry) {
        out[entry * lines.inner] = last_entries[out[entry * lines.inner]];
      }
    }
  };
  const int64_t scratch_size = empty_slots.count() + empty_slots.scratch_size();
  return with_scratch<int64_t>(bands.count, lines.length, scratch_size, work);
}

const RegisterLauncher launcher("last_writes", unpacking<LastWritesParams, run_last_writes>);

}  // namespace
}  // namespace redux::cpu
