// The CPU's general Row class. A formula (common/rows/formulas.h) is one operator, such as softmax,
// written as a few passes over a row. A Row class holds the data between those passes, and
// formulas.h says what its public methods do.
//
// One thread takes a whole row. Each pass is a flat loop over blocks of kBlock (32) elements, which
// the compiler vectorizes. After the first pass, the row is in the cache.
//
// Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary
// tree, and the chunks' totals are added from left to right. A subtree is an aligned power of two
// of a chunk's elements, or their sum.
#pragma once

#include <limits>

#include "common/rows/formulas.h"
#include "cpu/convert.h"
#include "cpu/rows/sums.h"

namespace redux::cpu {

// `Real` is the type of the arithmetic, and `In` is the type that the loops read. If they are the
// same, a row of another dtype, or one shorter than a block, is first converted and padded in the
// thread's workspace. Otherwise rows must have the dtype `In`, and at least kBlock elements.
template <class Passes, class In>
class Row {
  using Real = typename Passes::Real;
  using Element = typename Passes::Element;
  using Buffers = rows::Buffers<Real>;

  // A leaf is a part of a row whose values fit the L1 cache. It is a subtree of the fixed order.
  static constexpr int kLeaf = 1024;
  // Prefetching a longer row would evict the present one from the L2 cache.
  static constexpr int kMaxPrefetchedLength = 1 << 15;
  // The workspace starts with these arrays, each as long as a row that is padded to whole blocks.
  // After them come the levels of the RowStack (sums.h), which sums the parameters' gradients.
  enum Array { kInput, kGradOrCache, kWeight, kBias, kArrays };

 public:
  // Returns how many `Real`s of workspace a thread needs, if one call of `run` sums the parameters'
  // gradients over at most `group_rows` rows.
  static int64_t workspace_size(int64_t length, int64_t group_rows) {
    return padded(length) *
           (kArrays + Passes::kParameterGrads * RowStack<Real>::levels_for(group_rows));
  }

  REDUX_INLINE Row(const rows::Rows& rows, const Buffers& buffers, Real* workspace)
      : rows_(rows),
        buffers_(buffers),
        workspace_(workspace),
        stack_{array(kArrays), Passes::kParameterGrads * padded(rows.length), /*count=*/0} {
    if constexpr (Passes::kNorm)
      weight_ = parameter(buffers.weight, rows.weight, /*neutral=*/1, array(kWeight));
    if constexpr (Passes::kReadsBias)
      bias_ = parameter(buffers.bias, rows.bias, /*neutral=*/-0.0f, array(kBias));
  }

  // Runs the formula on the rows in [begin, end). If `subtree` is not null, it receives the
  // parameters' gradients summed over those rows, as one padded row for each parameter.
  REDUX_INLINE void run(int64_t begin, int64_t end, Real* subtree) {
    for (row_index_ = begin; row_index_ < end; ++row_index_) {
      x_ = readable(input_row(row_index_), array(kInput));
      if constexpr (Passes::kReadsGrad) grad_ = readable(grad_row(row_index_), array(kGradOrCache));
      if (is_group_norm()) {
        expand_channels(buffers_.weight, rows_.weight, array(kWeight));
        if constexpr (Passes::kReadsBias) expand_channels(buffers_.bias, rows_.bias, array(kBias));
      }
      passes_made_ = 0;
      Passes::run(*this);
      if (Passes::kParameterGrads && subtree) stack_.push();
    }
    if (Passes::kParameterGrads && subtree) stack_.drain(subtree);
  }

  // formulas.h says what the other public methods do.

  REDUX_INLINE int64_t length() const { return rows_.length; }
  REDUX_INLINE bool any(bool condition) const { return condition; }
  REDUX_INLINE Real eps_or_divisor() const { return Real(rows_.eps_or_divisor); }
  REDUX_INLINE Real row_grad() const { return buffers_.row_grad[row_index_]; }
  REDUX_INLINE Real x_at(int64_t column) const { return x_[column]; }

  // losses.h checks the targets before the forward pass. They are checked again here, so that one
  // that has changed since then cannot cause a read out of bounds.
  REDUX_INLINE int64_t target() const {
    const int64_t target = buffers_.target[row_index_];
    return target == rows_.ignore_index || target >= rows_.length ? -1 : target;
  }

  // The compiler does not vectorize a maximum of floats, so this compares integer keys. A key is a
  // float's bits, with all but the sign bit flipped if it is negative. Keys are then in the same
  // order as their floats, and a NaN has the greatest key. Flipping again gives the float back.
  REDUX_INLINE Real max() const {
    using Key = std::make_signed_t<Bits<Real>>;
    using Limits = std::numeric_limits<Key>;
    const auto flip = [](Key bits) { return bits ^ (bits >> Limits::digits & Limits::max()); };
    Key lane_maxima[kBlock], greatest = Limits::min();
    for_each_in_block([&](int i) { lane_maxima[i] = Limits::min(); });
    for_each_block(0, rows_.length, [&, x = x_](int64_t start) {
      for_each_in_block([&](int i) {
        const Real value = x[start + i];
        const Key key = flip(same_bits<Key>(value != value ? NAN : value));
        lane_maxima[i] = key > lane_maxima[i] ? key : lane_maxima[i];
      });
    });
    for_each_in_block(
        [&](int i) { greatest = lane_maxima[i] > greatest ? lane_maxima[i] : greatest; });
    return same_bits<Real>(flip(greatest));
  }

  template <class F>
  REDUX_INLINE Real sum(F f) {
    begin_pass();
    return sum_range(f, 0, rows_.length);
  }

  template <class F>
  REDUX_INLINE auto cache(F f) {
    if constexpr (Passes::kNorm) {
      return f;  // A norm's values are as quick to compute as to load.
    } else {
      begin_pass();
      evaluate(f, 0, rows_.length, array(kGradOrCache));
      return [cached = array(kGradOrCache)](const Element& element) __attribute__((always_inline)) {
        return cached[element.base_column + element.offset];
      };
    }
  }

  template <class F>
  REDUX_INLINE void write(F f) {
    begin_pass();
    char* const out = out_row(row_index_);
    if (rows_.length >= kBlock && rows_.result == kDtype<In>) {
      evaluate(f, 0, rows_.length, reinterpret_cast<In*>(out));
    } else {
      for_each_leaf(f, 0, rows_.length, [&](Real* values, int64_t first, int count) {
        store_floats(values, rows_.result, count, out + first * size_of(rows_.result));
      });
    }
  }

  template <class F>
  REDUX_INLINE void add_parameter_grad(int which, F f) {
    if (!buffers_.parameter_grads) return;
    if (!is_group_norm())
      return evaluate(f, 0, rows_.length, stack_.next() + which * padded(rows_.length));
    // A group norm writes sums of the shape (sample, weight or bias, group, channel). A later
    // kernel sums those over the samples.
    const int64_t sample = row_index_ / rows_.groups, group = row_index_ % rows_.groups;
    const int64_t positions = rows_.length / rows_.channels;
    Real* const sums =
        buffers_.parameter_grads + ((2 * sample + which) * rows_.groups + group) * rows_.channels;
    for (int64_t channel = 0; channel < rows_.channels; ++channel)
      sums[channel] = sum_range(f, channel * positions, (channel + 1) * positions);
  }

  REDUX_INLINE void write_scalar(Real value) const {
    char* const out = static_cast<char*>(buffers_.out) + row_index_ * size_of(rows_.result);
    store_floats(&value, rows_.result, 1, out);
  }

 private:
  REDUX_INLINE bool is_group_norm() const {
    return Passes::kLayerNorm && rows_.formula == rows::Formula::kGroupNorm;
  }

  // Gives each element of a group norm's row its channel's weight or bias, if `tensor` is not null.
  REDUX_INLINE void expand_channels(const void* tensor, Scalar dtype, Real* expanded) const {
    const int64_t first = row_index_ % rows_.groups * rows_.channels;
    const int64_t positions = rows_.length / rows_.channels;
    for (int64_t i = 0; tensor && i < rows_.channels; ++i) {
      Real value;
      load_floats(static_cast<const char*>(tensor) + (first + i) * size_of(dtype), dtype, 1,
                  &value);
      std::fill_n(expanded + i * positions, positions, value);
    }
  }

  // Returns the sum of `f` from `begin` to `end`, in the fixed order.
  template <class F>
  REDUX_INLINE Real sum_range(F f, int64_t begin, int64_t end) const {
    Real total = 0;
    for (int64_t chunk = begin; chunk < end; chunk += kChunk) {
      Real leaves[kChunk / kLeaf] = {}, *leaf = leaves;
      for_each_leaf(f, chunk, std::min(chunk + kChunk, end),
                    [&](Real* values, int64_t, int count) { *leaf++ = tree_sum(values, count); });
      total += end - begin <= kLeaf ? leaves[0] : combine_tree<Add<Real>>(leaves);
    }
    return total;
  }

  REDUX_INLINE Real* array(Array which) const { return workspace_ + which * padded(rows_.length); }

  REDUX_INLINE const char* input_row(int64_t index) const {
    return static_cast<const char*>(buffers_.input) +
           index * rows_.input_stride * size_of(rows_.element);
  }

  REDUX_INLINE const char* grad_row(int64_t index) const {
    return static_cast<const char*>(buffers_.grad) +
           index * rows_.grad_stride * size_of(rows_.element);
  }

  REDUX_INLINE char* out_row(int64_t index) const {
    return static_cast<char*>(buffers_.out) + index * rows_.length * size_of(rows_.result);
  }

  // Returns a pointer to the row as at least kBlock `Real`s. That is the row itself if it already
  // has this form, and otherwise a copy in `spare`. A short row is padded with its first element,
  // which changes no maximum.
  REDUX_INLINE const Real* as_floats(const void* row, Scalar dtype, Real* spare) const {
    if (dtype == kDtype<Real> && rows_.length >= kBlock) return static_cast<const Real*>(row);
    load_floats(row, dtype, rows_.length, spare);
    if (rows_.length < kBlock) std::fill(spare + rows_.length, spare + kBlock, spare[0]);
    return spare;
  }

  // Returns a row of the input or of its gradient in the form that the loops read.
  REDUX_INLINE const In* readable(const void* row, Real* spare) const {
    if constexpr (std::is_same_v<In, Real>) return as_floats(row, rows_.element, spare);
    return static_cast<const In*>(row);
  }

  // Returns a weight or a bias as floats. If there is none, they are all `neutral`.
  REDUX_INLINE const Real* parameter(const void* tensor, Scalar dtype, Real neutral,
                                     Real* spare) const {
    if (tensor && !is_group_norm()) return as_floats(tensor, dtype, spare);
    std::fill_n(spare, padded(rows_.length), neutral);
    return spare;
  }

  // Chooses what the next pass prefetches. The passes fetch a later row's input, its gradient and
  // its result, one tensor per pass, so that memory is busy throughout.
  REDUX_INLINE void begin_pass() {
    const int64_t later = std::min(row_index_ + prefetch_rows_, rows_.count - 1);
    const int pass = passes_made_++;
    if (pass == 0) {
      prefetch_ = {input_row(later), size_of(rows_.element)};
    } else if (pass == 1 && Passes::kReadsGrad) {
      prefetch_ = {grad_row(later), size_of(rows_.element)};
    } else if (Passes::kWritesRow) {
      prefetch_ = {out_row(later), size_of(rows_.result)};
    }
  }

  // The loop of every pass but `max`. It stores `f` of element `begin + i` in `values[i]`.
  template <class F, class Value>
  REDUX_INLINE void evaluate(F f, int64_t begin, int64_t end, Value* values) const {
    const In *x = x_, *grad = Passes::kReadsGrad ? grad_ : x_;
    const Real *weight = weight_, *bias = bias_;
    const char* prefetched = prefetch_.row + begin * prefetch_.element_bytes;
    const int64_t block_bytes = kBlock * prefetch_.element_bytes;
    for_each_block(begin, end, [&](int64_t start) {
      __builtin_prefetch(prefetched, /*rw=*/0, /*locality=*/2);
      __builtin_prefetch(prefetched + block_bytes / 2, /*rw=*/0, /*locality=*/2);
      prefetched += block_bytes;
      for_each_in_block([&](int i) {
        values[start - begin + i] = converted<Value>(f(
            Element{x[start + i], grad[start + i], weight[start + i], bias[start + i], start, i}));
      });
    });
  }

  // Calls `use(values, first, count)` with the values of `f` for each leaf from `begin` to `end`.
  template <class F, class Use>
  REDUX_INLINE void for_each_leaf(F f, int64_t begin, int64_t end, Use use) const {
    // `for_each_block` moves a partial last block back, to overlap the elements before it. So it
    // may start before the leaf does, and `values` has a spare block in front.
    alignas(64) Real values[kBlock + kLeaf];
    for (int64_t first = begin; first < end; first += kLeaf) {
      const int count = std::min<int64_t>(kLeaf, end - first);
      evaluate(f, first, first + count, values + kBlock);
      use(values + kBlock, first, count);
    }
  }

  const rows::Rows rows_;
  const Buffers buffers_;
  Real* const workspace_;
  RowStack<Real> stack_;
  const In *x_, *grad_;
  const Real *weight_ = workspace_, *bias_ = workspace_;  // Only a norm uses their values.
  const int64_t prefetch_rows_ =
      rows_.length > kMaxPrefetchedLength ? 0 : ceil_div<int64_t>(kLeaf, rows_.length);
  int64_t row_index_;
  int passes_made_;
  struct {
    const char* row;
    int64_t element_bytes;
  } prefetch_ = {};
};

}  // namespace redux::cpu
