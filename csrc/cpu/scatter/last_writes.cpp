// For each entry of an index, finds the last entry of its line that names the same place.
#include "cpu/room.h"
#include "cpu/scatter/params.h"
#include "cpu/scatter/slots.h"

namespace redux::cpu {
namespace {

const char* run_last_writes(const LastWritesParams& p, void* const* buffers, void*) {
  const Lines& l = p.lines;
  const Bands lines(l, 1);
  const Slots layout(p.places, l.length);
  const auto work = [&](int64_t begin, int64_t end, int64_t* last) {
    Slots slots = layout;
    for (int64_t line = begin; line < end; ++line) {
      const IndexLine index{buffers[0], p.index_element, lines[line].input_offset(l), l.stride,
                            p.places};
      int64_t* const out = static_cast<int64_t*>(buffers[1]) + lines[line].out_offset(l, l.length);
      slots.start_line(last + slots.count());
      for (int64_t entry = 0; entry < l.length; ++entry)
        last[out[entry * l.inner] = slots.slot_of(index[entry])] = entry;
      for (int64_t entry = 0; entry < l.length; ++entry)
        out[entry * l.inner] = last[out[entry * l.inner]];
    }
  };
  return with_room<int64_t>(lines.count, l.length, layout.count() + layout.room(), work);
}

const RegisterLauncher launcher("last_writes", unpacking<LastWritesParams, run_last_writes>);

}  // namespace
}  // namespace redux::cpu
