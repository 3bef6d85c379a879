// `cumsum` on the CPU. Each prefix is bitwise equal to `sum` over the same elements.
//
// The input has the shape (outer, length, inner), and is scanned along `length`:
//
//   line   input[o, :, i], which is one independent scan
//   row    input[o, position, :], which has one element of each of `inner` lines
//   band   some neighbouring lines. Each task of a thread is one band.
//   block  kBlock (32) neighbouring values, which the loops take at a time
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum.
//
// So a prefix starts from its last element, and adds the finished subtrees before it in its chunk,
// smallest first. It adds the total of the earlier chunks last. Each line keeps those sums in a
// stack. Level i of the stack holds a subtree of 2^i elements, and is occupied if bit i of the
// position within the chunk is set. Level kLevels holds the total of the earlier chunks, which
// starts as +0.0. For example, position 6 is 0b110, so levels 1 and 2 are occupied:
//
//   prefix 6 = ((x6 + (x4 + x5)) + ((x0 + x1) + (x2 + x3))) + earlier chunks
//                     level 1      level 2                    level kLevels
//
// The order of an integer sum does not matter, so integers use only a running total, which they
// keep at level kLevels. `Acc` is the type in which sums are accumulated.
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

constexpr int kLevels = 13;  // The height of a chunk's tree.
// The most lines in a band, and the most elements that are lifted at a time. To lift an element is
// to load it and convert it to Acc.
constexpr int64_t kMaxBandLines = 256, kLiftedAtOnce = 1024;
static_assert(1 << kLevels == kChunk);

template <class Acc>
using Vector = typename VectorOf<Acc, 16>::type;  // Any processor shuffles these quickly.
template <class Acc>
constexpr int kLanes = sizeof(Vector<Acc>) / sizeof(Acc);

// Returns what one step of the scan adds to a SIMD vector that is already scanned within runs of
// kHalf lanes. In each subtree of 2 * kHalf lanes, the upper half gets the lower half's total, and
// the lower half gets zeros. With kHalf = 2, [a, a+b, c, c+d] gives [0, 0, a+b, a+b].
//
// Adding those zeros turns -0.0 into +0.0. That changes no result, because every prefix is finally
// added to the total of the earlier chunks, which is never -0.0 and so has the same effect.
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
      // The lower half's total is the last value before the upper half begins.
      block[i] += block[(i & -kVectorsPerHalf) - 1][kWidth - 1];
    }
  }
  if constexpr (2 * kHalf < kBlock) scan_block<Acc, 2 * kHalf>(block);
}

// Scans `count` values of one line in place, a block at a time, and updates the line's stack. The
// values start at position `first` of the line, which must be a multiple of kBlock. They must be
// padded with zeros to whole blocks.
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
      // Bit i says that level i is occupied. kChunk is bit kLevels, whose level always is.
      const uint64_t occupied = position % kChunk | kChunk;
      // This block merges with the occupied levels just above its own size, and the merged subtree
      // goes to the first free level. At position 96 = 0b1100000, it merges with levels 5 and 6,
      // and goes to level 7. A chunk's last block finds no free level, so it merges with them all,
      // and becomes the new total at level kLevels.
      const int free_level = __builtin_ctzll(~(occupied | (kBlock - 1)));
      Acc subtree = block[kVectors - 1][kWidth - 1];
      for (uint64_t bits = occupied; bits; bits &= bits - 1) {
        const int level = __builtin_ctzll(bits);
        const Acc earlier_sum = stack[level];
        for (auto& vector : block) vector += earlier_sum;
        if (level < free_level) subtree += earlier_sum;
      }
      stack[std::min(free_level, kLevels)] = subtree;
      for (int i = 0; i < kVectors; ++i)
        std::memcpy(values + i * kWidth, &block[i], sizeof(*block));
    }
  }
}

// Replaces the elements of `width` lines at one `position` with their prefixes, and updates the
// lines' stacks. `row` must be padded to whole blocks. The stacks of each kBlock lines lie
// together, with the shape (kLevels + 1, kBlock). `occupied` and `free_level` are as in
// `scan_along`, but for a single element in place of a block.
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
        const Acc* const earlier_sum = level_of(__builtin_ctzll(bits));
        for_each_in_block([&](int i) { block[i] += earlier_sum[i]; });
      }
    };
    for_each_in_block([&](int i) { block[i] = row[first + i]; });
    // The levels below the free one merge with this row into the subtree that goes there.
    add(occupied & ((1 << free_level) - 1));
    for_each_in_block([&](int i) { level_of(std::min(free_level, kLevels))[i] = block[i]; });
    // The levels above the free one complete the prefix, and stay in the stack.
    add(occupied >> free_level << free_level);
    for_each_in_block([&](int i) { row[first + i] = block[i]; });
  }
}

// Returns the same lines, with the roles of `outer` and `inner` exchanged.
Lines transposed(const Lines& lines) {
  return {lines.inner,        lines.length, lines.outer,
          lines.inner_stride, lines.stride, lines.outer_stride};
}

// Scans every line, and returns null or an error message. It works in one of two ways:
//
//   - If `params.wide` says that rows are contiguous and long enough, it vectorizes across a band
//     of lines, and takes one row at a time (`scan_across`).
//   - Otherwise a band is a single line, and it vectorizes along that line (`scan_along`).
//
// Lines shorter than a block would not fill the vectors. If there are enough of them, `outer` and
// `inner` are exchanged, and they are scanned in the first way, across the `outer` dim.
template <class Acc>
const char* scan_all(const ScanParams& params, const Loops& loops, void* const* buffers) {
  const int64_t outer = params.lines.outer, length = params.lines.length,
                inner = params.lines.inner;
  const Lines contiguous{outer, length, inner, length * inner, inner, 1};
  const bool is_short = !params.wide && length < kBlock && outer >= length;
  const Lines in = is_short ? transposed(params.lines) : params.lines;
  const Lines out = is_short ? transposed(contiguous) : contiguous;
  const bool by_rows = params.wide || is_short;
  // This cuts the lines into `bands.count` bands: `bands.per_row` for each index along `in.outer`.
  const Bands bands(in, /*max_width=*/by_rows ? kMaxBandLines : 1);
  const int64_t stack_size = (kLevels + 1) * (by_rows ? padded(bands.width) : 1);
  // `widest` picks the copy of a function that is compiled for this processor's best SIMD
  // instructions. It has nothing to do with `params.wide`.
  const auto scan = by_rows ? widest<scan_across<Acc>>() : widest<scan_along<Acc>>();
  const auto work = [&](int64_t begin, int64_t end, Acc* values) {
    const char* const input = static_cast<const char*>(buffers[0]);
    Acc* const stack = values + kLiftedAtOnce;
    // `loops` serve every type of accumulator, so they take `values` as bytes.
    char* const value_bytes = reinterpret_cast<char*>(values);
    for (int64_t task = begin; task < end; ++task) {
      // Consecutive tasks should be neighbours in the result. Once lines are transposed, the
      // result's fastest dim is `in.outer`, so the tasks count through that dim first.
      const Band band = bands[is_short ? task % in.outer * bands.per_row + task / in.outer : task];
      std::fill_n(stack, stack_size, Acc(0));
      for (int64_t position = 0; position < in.length; position += by_rows ? 1 : kLiftedAtOnce) {
        const int64_t count = by_rows ? band.width : std::min(kLiftedAtOnce, in.length - position);
        const char* const first =
            input + (band.input_offset(in) + position * in.stride) * loops.element_size;
        loops.lift({first, count, by_rows ? in.inner_stride : in.stride}, value_bytes);
        std::fill(values + count, values + padded(count), Acc(0));
        scan(values, position, count, stack);
        // `input_offset` applies whichever strides it is given, so here it is an offset in the
        // result. `store` takes the result's dtype from the recipe, which describes a reduction's
        // dtypes and arithmetic. Its `length` is the divisor of a mean, which a sum ignores.
        loops.store(value_bytes, count, buffers[1], band.input_offset(out) + position * out.stride,
                    by_rows ? out.inner_stride : out.stride, &params.recipe, /*length=*/0);
      }
    }
  };
  // The elements in a band are its cost, which decides how many threads are worth using.
  return with_scratch<Acc>(bands.count, /*elements_per_item=*/length * bands.width,
                           /*scratch_size=*/kLiftedAtOnce + stack_size, work);
}

// The launcher, whose buffers are the input and the result. `loops` are the compiled functions that
// load elements and store results in the dtypes that `params.recipe` names.
const char* run_scan(const ScanParams& params, void* const* buffers, void* /*stream*/) {
  const Loops loops = find_loops(params.recipe);
  // Python has asked for loops that this library lacks, so the error says that it is out of date.
  if (loops.lift == nullptr) return kOutOfDate;
  // `ordered` means that the order of the additions affects the bits, as it does only for floats.
  if (!loops.ordered) return scan_all<uint64_t>(params, loops, buffers);
  return loops.acc_size == 8 ? scan_all<double>(params, loops, buffers)
                             : scan_all<float>(params, loops, buffers);
}

const RegisterLauncher launcher("scan", unpacking<ScanParams, run_scan>);

}  // namespace
}  // namespace redux::cpu
