// Prefixes of the fixed order. Within a chunk, a prefix is its last element added to the finished
// subtrees before it, smallest first; the chunks before it come last.
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/blocks.h"
#include "cpu/reduce/loops.h"
#include "cpu/room.h"
#include "cpu/scan/params.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

constexpr int kLevels = 13;
constexpr int64_t kWidestBand = 256, kBatch = 1024;
static_assert(1 << kLevels == kChunk);

template <class Acc>
using Vector = typename VectorOf<Acc, 16>::type;  // Any processor shuffles these quickly.
template <class Acc>
constexpr int kLanes = sizeof(Vector<Acc>) / sizeof(Acc);

// In each subtree of 2 * kHalf lanes, the lower half's total in the upper half, and zeros below.
// Adding those zeros loses only the sign of -0, as every prefix does when it is added to +0 last.
template <int kHalf, class Acc, int... kLane>
REDUX_INLINE Vector<Acc> lower_totals(const Vector<Acc>& v, std::integer_sequence<int, kLane...>) {
  const Vector<Acc> totals{v[(kLane & -2 * kHalf) + kHalf - 1]...}, upper{Acc(kLane & kHalf)...};
  return upper != 0 ? totals : 0;
}

// The upper half of each subtree adds the lower half's total to its elements, from the leaves up.
template <class Acc, int kHalf = 1>
REDUX_INLINE void scan_block(Vector<Acc>* block) {
  constexpr int kWidth = kLanes<Acc>;
  for (int i = 0; i < kBlock / kWidth; ++i) {
    if constexpr (kHalf < kWidth) {
      block[i] += lower_totals<kHalf, Acc>(block[i], std::make_integer_sequence<int, kWidth>());
    } else if (i * kWidth & kHalf) {
      block[i] += block[(i & -kHalf / kWidth) - 1][kWidth - 1];
    }
  }
  if constexpr (2 * kHalf < kBlock) scan_block<Acc, 2 * kHalf>(block);
}

// `held` has a place for each level of a chunk's tree, and then one for the chunks so far.
// `values` start at `first`, and have room for whole blocks.
template <class Acc>
REDUX_INLINE void scan_along(Acc* values, int64_t first, int64_t count, Acc* held) {
  if constexpr (std::is_integral_v<Acc>) {
    Acc total = held[kLevels];
    for (int64_t i = 0; i < count; ++i) values[i] = total += values[i];
    held[kLevels] = total;
  } else {
    for (int64_t at = first; at < first + count; at += kBlock, values += kBlock) {
      constexpr int kWidth = kLanes<Acc>, kVectors = kBlock / kWidth;
      Vector<Acc> block[kVectors];
      for (int i = 0; i < kVectors; ++i)
        std::memcpy(&block[i], values + i * kWidth, sizeof(*block));
      scan_block<Acc>(block);
      const uint64_t before = at % kChunk | kChunk;
      // The lowest level that is free takes this block's subtree. If none is, the chunk is whole.
      const int free = __builtin_ctzll(~(before | (kBlock - 1)));
      Acc subtree = block[kVectors - 1][kWidth - 1];
      for (uint64_t bits = before; bits; bits &= bits - 1) {
        const int level = __builtin_ctzll(bits);
        const Acc lower = held[level];
        for (auto& vector : block) vector += lower;
        if (level < free) subtree += lower;
      }
      held[std::min(free, kLevels)] = subtree;
      for (int i = 0; i < kVectors; ++i)
        std::memcpy(values + i * kWidth, &block[i], sizeof(*block));
    }
  }
}

// The same for one row of many lines.
template <class Acc>
REDUX_INLINE void scan_across(Acc* row, int64_t at, int64_t width, Acc* held) {
  const uint64_t before = (std::is_integral_v<Acc> ? 0 : at % kChunk) | kChunk;
  const int free = std::is_integral_v<Acc> ? kLevels + 1 : __builtin_ctzll(~before);
  for (int64_t first = 0; first < width; first += kBlock) {
    Acc block[kBlock];
    const auto place = [&](int level) { return held + (first * (kLevels + 1) + level * kBlock); };
    const auto add = [&](uint64_t bits) {
      for (; bits; bits &= bits - 1) {
        const Acc* const lower = place(__builtin_ctzll(bits));
        for_each_in_block([&](int i) { block[i] += lower[i]; });
      }
    };
    for_each_in_block([&](int i) { block[i] = row[first + i]; });
    add(before & ((1 << free) - 1));
    for_each_in_block([&](int i) { place(std::min(free, kLevels))[i] = block[i]; });
    add(before >> free << free);
    for_each_in_block([&](int i) { row[first + i] = block[i]; });
  }
}

template <class Acc>
const char* scan_lines(const ScanParams& p, const Loops& loops, void* const* buffers) {
  const Lines& l = p.lines;
  const Bands bands(l, p.wide ? kWidestBand : 1);
  const int64_t held_size = (kLevels + 1) * (p.wide ? padded(bands.width) : 1);
  static const auto along = widest<scan_along<Acc>>(), across = widest<scan_across<Acc>>();
  return with_room<Acc>(
      bands.count, l.length * bands.width, kBatch + held_size,
      [&](int64_t begin, int64_t end, Acc* values) {
        char* const accs = reinterpret_cast<char*>(values);
        for (int64_t index = begin; index < end; ++index) {
          const Band band = bands[index];
          std::fill_n(values + kBatch, held_size, Acc(0));
          for (int64_t at = 0; at < l.length; at += p.wide ? 1 : kBatch) {
            const int64_t count = p.wide ? band.width : std::min(kBatch, l.length - at);
            const char* const input = static_cast<char*>(buffers[0]) +
                                      (band.input_offset(l) + at * l.stride) * loops.element_size;
            loops.lift({input, count, p.wide ? 1 : l.stride}, accs);
            std::fill(values + count, values + padded(count), Acc(0));
            (p.wide ? across : along)(values, at, count, values + kBatch);
            loops.store(accs, count, buffers[1], band.out_offset(l, l.length) + at * l.inner,
                        p.wide ? 1 : l.inner, &p.recipe, 0);
          }
        }
      });
}

// Lines that are shorter than a block are taken side by side, an element of each at a time.
template <class Acc>
const char* scan_short_lines(const ScanParams& p, const Loops& loops, void* const* buffers) {
  const Lines& l = p.lines;
  static const auto across = widest<scan_across<Acc>>();
  const auto work = [&](int64_t begin, int64_t end, Acc* values) {
    char* const accs = reinterpret_cast<char*>(values);
    for (int64_t index = begin; index < end; ++index) {
      const Band first{index / l.inner * kWidestBand, index % l.inner, 1};
      const int64_t count = std::min(kWidestBand, l.outer - first.outer);
      std::fill_n(values, kWidestBand + (kLevels + 1) * padded(count), Acc(0));
      for (int64_t at = 0; at < l.length; ++at) {
        const int64_t offset = first.input_offset(l) + at * l.stride;
        loops.lift(
            {static_cast<char*>(buffers[0]) + offset * loops.element_size, count, l.outer_stride},
            accs);
        across(values, at, count, values + kWidestBand);
        loops.store(accs, count, buffers[1], first.out_offset(l, l.length) + at * l.inner,
                    l.length * l.inner, &p.recipe, 0);
      }
    }
  };
  return with_room<Acc>(ceil_div(l.outer, kWidestBand) * l.inner, kWidestBand * l.length,
                        (kLevels + 2) * kWidestBand, work);
}

template <class Acc>
const char* scan(const ScanParams& p, const Loops& loops, void* const* buffers) {
  const bool is_short = !p.wide && p.lines.length < kBlock && p.lines.outer >= p.lines.length;
  return (is_short ? scan_short_lines<Acc> : scan_lines<Acc>)(p, loops, buffers);
}

const char* run_scan(const ScanParams& p, void* const* buffers, void*) {
  const Loops loops = find_loops(p.recipe);
  if (loops.lift == nullptr) return kOutOfDate;
  if (!loops.ordered) return scan<uint64_t>(p, loops, buffers);
  return loops.acc_size == 8 ? scan<double>(p, loops, buffers) : scan<float>(p, loops, buffers);
}

const RegisterLauncher launcher("scan", unpacking<ScanParams, run_scan>);

}  // namespace
}  // namespace redux::cpu
