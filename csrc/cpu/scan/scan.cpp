// `cumsum`: each prefix of a line has the bits of a sum over it in the fixed order. cpu/lines.h
// defines lines, rows and bands, and threads share the bands.
//
// Within a chunk, a prefix is its last element added to the finished subtrees before it, smallest
// first. The total of the earlier chunks comes last. Each line keeps those sums in a stack, whose
// level i holds a subtree of 2^i elements, and whose level kLevels holds the earlier chunks. The
// bits of an element's position in its chunk say which levels are occupied.
//
// Integers have no order to keep, so they use only a running total, at level kLevels.
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/blocks.h"
#include "cpu/reduce/loops.h"
#include "cpu/scan/params.h"
#include "cpu/scratch.h"
#include "cpu/vectorize.h"

namespace redux::cpu {
namespace {

constexpr int kLevels = 13;  // Of a chunk's tree.
constexpr int64_t kWidestBand = 256, kLiftedAtOnce = 1024;
static_assert(1 << kLevels == kChunk);

template <class Acc>
using Vector = typename VectorOf<Acc, 16>::type;  // Any processor shuffles these quickly.
template <class Acc>
constexpr int kLanes = sizeof(Vector<Acc>) / sizeof(Acc);

// Takes a vector that is scanned within runs of kHalf lanes. For each subtree of 2 * kHalf lanes,
// it returns the lower half's total in the upper half, and zeros in the lower. Adding those zeros
// loses only the sign of -0, as every prefix does anyway when it is added to +0 last.
template <int kHalf, class Acc, int... kLane>
REDUX_INLINE Vector<Acc> lower_totals(const Vector<Acc>& vector,
                                      std::integer_sequence<int, kLane...>) {
  const Vector<Acc> totals{vector[kLane / (2 * kHalf) * (2 * kHalf) + kHalf - 1]...};
  const Vector<Acc> is_upper{Acc(kLane & kHalf)...};
  return is_upper != 0 ? totals : 0;
}

// Scans a block of kBlock values in place, by Sklansky's scan. From the leaves up, the upper half
// of each subtree adds the lower half's total to its elements.
template <class Acc, int kHalf = 1>
REDUX_INLINE void scan_block(Vector<Acc>* block) {
  constexpr int kWidth = kLanes<Acc>, kVectorsPerHalf = kHalf / kWidth;
  for (int i = 0; i < kBlock / kWidth; ++i) {
    if constexpr (kHalf < kWidth) {
      block[i] += lower_totals<kHalf, Acc>(block[i], std::make_integer_sequence<int, kWidth>());
    } else if ((i * kWidth) & kHalf) {  // This vector lies in an upper half.
      block[i] += block[(i & -kVectorsPerHalf) - 1][kWidth - 1];
    }
  }
  if constexpr (2 * kHalf < kBlock) scan_block<Acc, 2 * kHalf>(block);
}

// Scans `count` values of one line in place, a block at a time, and updates the line's stack. They
// start at position `first` of the line, and are padded to whole blocks.
template <class Acc>
REDUX_INLINE void scan_along(Acc* values, int64_t first, int64_t count, Acc* stack) {
  if constexpr (std::is_integral_v<Acc>) {
    Acc total = stack[kLevels];
    for (int64_t i = 0; i < count; ++i) values[i] = (total += values[i]);
    stack[kLevels] = total;
  } else {
    for (int64_t position = first; position < first + count; position += kBlock, values += kBlock) {
      constexpr int kWidth = kLanes<Acc>, kVectors = kBlock / kWidth;
      Vector<Acc> block[kVectors];
      for (int i = 0; i < kVectors; ++i)
        std::memcpy(&block[i], values + i * kWidth, sizeof(*block));
      scan_block<Acc>(block);
      const uint64_t occupied = position % kChunk | kChunk;  // A bit for each level.
      // The lowest level that is free takes this block's subtree. If none is, the chunk is whole.
      const int free_level = __builtin_ctzll(~(occupied | (kBlock - 1)));
      Acc subtree = block[kVectors - 1][kWidth - 1];
      for (uint64_t bits = occupied; bits; bits &= bits - 1) {
        const int level = __builtin_ctzll(bits);
        const Acc lower = stack[level];
        for (auto& vector : block) vector += lower;
        if (level < free_level) subtree += lower;
      }
      stack[std::min(free_level, kLevels)] = subtree;
      for (int i = 0; i < kVectors; ++i)
        std::memcpy(values + i * kWidth, &block[i], sizeof(*block));
    }
  }
}

// Turns one row of `width` lines into their prefixes, and updates their stacks. The stacks of a
// block of lines lie together, with the shape (kLevels + 1, kBlock).
template <class Acc>
REDUX_INLINE void scan_across(Acc* row, int64_t position, int64_t width, Acc* stack) {
  const uint64_t occupied = (std::is_integral_v<Acc> ? 0 : position % kChunk) | kChunk;
  const int free_level = std::is_integral_v<Acc> ? kLevels + 1 : __builtin_ctzll(~occupied);
  for (int64_t first = 0; first < width; first += kBlock) {
    Acc block[kBlock];
    const auto level_of = [&](int level) {
      return stack + (first * (kLevels + 1) + level * kBlock);
    };
    const auto add = [&](uint64_t bits) {
      for (; bits; bits &= bits - 1) {
        const Acc* const lower = level_of(__builtin_ctzll(bits));
        for_each_in_block([&](int i) { block[i] += lower[i]; });
      }
    };
    for_each_in_block([&](int i) { block[i] = row[first + i]; });
    // The levels below the free one merge with this row into the subtree that goes there.
    add(occupied & ((1 << free_level) - 1));
    for_each_in_block([&](int i) { level_of(std::min(free_level, kLevels))[i] = block[i]; });
    add(occupied >> free_level << free_level);
    for_each_in_block([&](int i) { row[first + i] = block[i]; });
  }
}

// Returns the same lines, with the roles of `outer` and `inner` exchanged.
Lines transposed(const Lines& lines) {
  return {lines.inner,        lines.length, lines.outer,
          lines.inner_stride, lines.stride, lines.outer_stride};
}

// Scans a band of lines a row at a time if rows are wide, and otherwise one line in long runs.
// Lines that are shorter than a block are transposed, so that they form wide rows too.
template <class Acc>
const char* scan_all(const ScanParams& params, const Loops& loops, void* const* buffers) {
  const int64_t outer = params.lines.outer, length = params.lines.length,
                inner = params.lines.inner;
  const Lines contiguous{outer, length, inner, length * inner, inner, 1};
  const bool is_short = !params.wide && length < kBlock && outer >= length;
  const Lines in = is_short ? transposed(params.lines) : params.lines;
  const Lines out = is_short ? transposed(contiguous) : contiguous;
  const bool by_rows = params.wide || is_short;
  const Bands bands(in, by_rows ? kWidestBand : 1);
  const int64_t stack_size = (kLevels + 1) * (by_rows ? padded(bands.width) : 1);
  const auto scan = by_rows ? widest<scan_across<Acc>>() : widest<scan_along<Acc>>();
  const auto work = [&](int64_t begin, int64_t end, Acc* values) {
    const char* const input = static_cast<const char*>(buffers[0]);
    Acc* const stack = values + kLiftedAtOnce;
    char* const accs = reinterpret_cast<char*>(values);
    for (int64_t task = begin; task < end; ++task) {
      // Consecutive tasks are neighbours in memory, whether the lines are transposed or not.
      const Band band = bands[is_short ? task % in.outer * bands.per_row + task / in.outer : task];
      std::fill_n(stack, stack_size, Acc(0));
      for (int64_t position = 0; position < in.length; position += by_rows ? 1 : kLiftedAtOnce) {
        const int64_t count = by_rows ? band.width : std::min(kLiftedAtOnce, in.length - position);
        const char* const first =
            input + (band.input_offset(in) + position * in.stride) * loops.element_size;
        loops.lift({first, count, by_rows ? in.inner_stride : in.stride}, accs);
        std::fill(values + count, values + padded(count), Acc(0));
        scan(values, position, count, stack);
        loops.store(accs, count, buffers[1], band.input_offset(out) + position * out.stride,
                    by_rows ? out.inner_stride : out.stride, &params.recipe, 0);
      }
    }
  };
  return with_scratch<Acc>(bands.count, length * bands.width, kLiftedAtOnce + stack_size, work);
}

// The buffers are the input and the result.
const char* run_scan(const ScanParams& params, void* const* buffers, void*) {
  const Loops loops = find_loops(params.recipe);
  if (loops.lift == nullptr) return kOutOfDate;
  if (!loops.ordered) return scan_all<uint64_t>(params, loops, buffers);
  return loops.acc_size == 8 ? scan_all<double>(params, loops, buffers)
                             : scan_all<float>(params, loops, buffers);
}

const RegisterLauncher launcher("scan", unpacking<ScanParams, run_scan>);

}  // namespace
}  // namespace redux::cpu
