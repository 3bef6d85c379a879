// The passes over one row on the CPU. Each is a flat loop.
#pragma once

#include <limits>

#include "common/rows/formulas.h"
#include "cpu/convert.h"
#include "cpu/rows/sums.h"

namespace redux::cpu {

// The loops read `In`. It is `Real` for a row that must be converted or padded first.
template <class Program, class In>
class Row {
  using Real = typename Program::Real;
  using Element = typename Program::Element;
  using Buffers = rows::BuffersOf<Real>;

  static constexpr int kLeaf = 1024;  // Elements whose values are in the L1 cache at once.
  static constexpr int kLongestPrefetched = 1 << 15;  // A longer row would evict this one from L2.
  static constexpr bool kCentres = Program::kFormula == rows::Formula::kLayerNorm;
  static constexpr bool kHasBias = kCentres && !Program::kBackward;
  enum Array { kInput, kSecond, kWeight, kBias, kArrays };

 public:
  // In numbers of `Real`, for a thread that sums the parameters' gradients over `group` rows at a
  // time.
  static int64_t room_for(int64_t length, int64_t group) {
    return padded(length) *
           (kArrays + Program::kParameterGrads * RowStack<Real>::levels_for(group));
  }

  REDUX_INLINE Row(const rows::Rows& p, const Buffers& at, Real* room)
      : p_(p),
        at_(at),
        room_(room),
        stack_{array(kArrays), Program::kParameterGrads * padded(p.length), 0} {
    if constexpr (Program::kNorm) weight_ = parameter(at.weight, p.weight, 1, array(kWeight));
    if constexpr (kHasBias) bias_ = parameter(at.bias, p.bias, -0.0f, array(kBias));
  }

  // `subtree` takes these rows' share of the parameters' gradients, each padded.
  REDUX_INLINE void run(int64_t begin, int64_t end, Real* subtree) {
    for (index_ = begin; index_ < end; ++index_) {
      x_ = readable(input_row(index_), array(kInput));
      if constexpr (Program::kReadsGrad) grad_ = readable(grad_row(index_), array(kSecond));
      if (is_group_norm()) {
        spread_over_channels(at_.weight, p_.weight, array(kWeight));
        if constexpr (kHasBias) spread_over_channels(at_.bias, p_.bias, array(kBias));
      }
      passes_ = 0;
      Program::run(*this);
      if (Program::kParameterGrads && subtree) stack_.push();
    }
    if (Program::kParameterGrads && subtree) stack_.drain(subtree);
  }

  REDUX_INLINE int64_t length() const { return p_.length; }
  REDUX_INLINE bool any(bool condition) const { return condition; }
  REDUX_INLINE Real constant() const { return Real(p_.constant); }
  REDUX_INLINE Real row_grad() const { return at_.row_grad[index_]; }
  REDUX_INLINE Real at_column(int64_t column) const { return x_[column]; }

  // The range has been checked; this keeps a target that changed since from being an address.
  REDUX_INLINE int64_t target() const {
    const int64_t target = at_.target[index_];
    return target == p_.ignore_index || target >= p_.length ? -1 : target;
  }

  REDUX_INLINE Real max() const {
    // As integers, floats of either sign can be put in order, and the compiler vectorizes those.
    using Key = std::make_signed_t<Bits<Real>>;
    using Limits = std::numeric_limits<Key>;
    const auto in_order = [](Key bits) { return bits ^ (bits >> Limits::digits & Limits::max()); };
    Key lanes[kBlock], greatest = Limits::min();
    for_each_in_block([&](int i) { lanes[i] = Limits::min(); });
    for_each_block(0, p_.length, [&, x = x_](int64_t at) {
      for_each_in_block([&](int i) {
        const Real value = x[at + i];
        const Key key = in_order(same_bits<Key>(value != value ? NAN : value));
        lanes[i] = key > lanes[i] ? key : lanes[i];
      });
    });
    for_each_in_block([&](int i) { greatest = lanes[i] > greatest ? lanes[i] : greatest; });
    return same_bits<Real>(in_order(greatest));
  }

  template <class F>
  REDUX_INLINE Real sum(F f) {
    begin_pass();
    return sum_range(f, 0, p_.length);
  }

  template <class F>
  REDUX_INLINE auto keep(F f) {
    if constexpr (Program::kNorm) {
      return f;  // It is as quick to compute as to load.
    } else {
      begin_pass();
      evaluate(f, 0, p_.length, array(kSecond));
      return [kept = array(kSecond)](const Element& e)
                 __attribute__((always_inline)) { return kept[e.first + e.place]; };
    }
  }

  template <class F>
  REDUX_INLINE void write(F f) {
    begin_pass();
    char* const out = out_row(index_);
    if (p_.length >= kBlock && p_.result == kDtype<In>) {
      evaluate(f, 0, p_.length, reinterpret_cast<In*>(out));
    } else {
      for_each_leaf(f, 0, p_.length, [&](Real* values, int64_t first, int count) {
        store_floats(values, p_.result, count, out + first * size_of(p_.result));
      });
    }
  }

  template <class F>
  REDUX_INLINE void add_to(int which, F f) {
    if (!at_.parameter_grads) return;
    if (!is_group_norm())
      return evaluate(f, 0, p_.length, stack_.next() + which * padded(p_.length));
    // Its gradients are (sample, which, channel), and Python sums them over the samples.
    const int64_t sample = index_ / p_.groups, group = index_ % p_.groups,
                  run = p_.length / p_.channels;
    Real* const sums =
        at_.parameter_grads + ((2 * sample + which) * p_.groups + group) * p_.channels;
    for (int64_t i = 0; i < p_.channels; ++i) sums[i] = sum_range(f, i * run, (i + 1) * run);
  }

  REDUX_INLINE void write_one(Real value) const {
    store_floats(&value, p_.result, 1, static_cast<char*>(at_.out) + index_ * size_of(p_.result));
  }

 private:
  REDUX_INLINE bool is_group_norm() const {
    return kCentres && p_.formula == rows::Formula::kGroupNorm;
  }

  // Gives each element of this row its channel's weight or bias.
  REDUX_INLINE void spread_over_channels(const void* given, Scalar dtype, Real* to) const {
    const int64_t first = index_ % p_.groups * p_.channels, run = p_.length / p_.channels;
    for (int64_t i = 0; given && i < p_.channels; ++i) {
      Real value;
      load_floats(static_cast<const char*>(given) + (first + i) * size_of(dtype), dtype, 1, &value);
      std::fill_n(to + i * run, run, value);
    }
  }

  template <class F>
  REDUX_INLINE Real sum_range(F f, int64_t begin, int64_t end) const {
    Real total = 0;
    for (int64_t chunk = begin; chunk < end; chunk += kChunk) {
      Real leaves[kChunk / kLeaf] = {}, *leaf = leaves;
      for_each_leaf(f, chunk, std::min(chunk + kChunk, end),
                    [&](Real* values, int64_t, int count) { *leaf++ = tree(values, count); });
      total += end - begin <= kLeaf ? leaves[0] : combine_tree<Add<Real>>(leaves);
    }
    return total;
  }

  REDUX_INLINE Real* array(Array which) const { return room_ + which * padded(p_.length); }

  REDUX_INLINE const char* input_row(int64_t index) const {
    return static_cast<const char*>(at_.input) + index * p_.input_stride * size_of(p_.element);
  }

  REDUX_INLINE const char* grad_row(int64_t index) const {
    return static_cast<const char*>(at_.grad) + index * p_.grad_stride * size_of(p_.element);
  }

  REDUX_INLINE char* out_row(int64_t index) const {
    return static_cast<char*>(at_.out) + index * p_.length * size_of(p_.result);
  }

  // Where they are, or else in `spare`. A short row is padded with an element, which changes no
  // maximum.
  REDUX_INLINE const Real* as_floats(const void* row, Scalar dtype, Real* spare) const {
    if (dtype == kDtype<Real> && p_.length >= kBlock) return static_cast<const Real*>(row);
    load_floats(row, dtype, p_.length, spare);
    if (p_.length < kBlock) std::fill(spare + p_.length, spare + kBlock, spare[0]);
    return spare;
  }

  REDUX_INLINE const In* readable(const void* row, Real* spare) const {
    return static_cast<const In*>(std::is_same_v<In, Real> ? as_floats(row, p_.element, spare)
                                                           : row);
  }

  REDUX_INLINE const Real* parameter(const void* given, Scalar dtype, Real neutral,
                                     Real* spare) const {
    if (given && !is_group_norm()) return as_floats(given, dtype, spare);
    std::fill_n(spare, padded(p_.length), neutral);
    return spare;
  }

  // Each pass prefetches one tensor's part of a later row, so that memory is busy throughout.
  REDUX_INLINE void begin_pass() {
    const int64_t later = std::min(index_ + ahead_, p_.count - 1);
    const int pass = passes_++;
    if (pass == 0) {
      wanted_ = {input_row(later), size_of(p_.element)};
    } else if (pass == 1 && Program::kReadsGrad) {
      wanted_ = {grad_row(later), size_of(p_.element)};
    } else if (Program::kWritesRow) {
      wanted_ = {out_row(later), size_of(p_.result)};
    }
  }

  // `values` stands for the elements from `begin`.
  template <class F, class Value>
  REDUX_INLINE void evaluate(F f, int64_t begin, int64_t end, Value* values) const {
    const In *x = x_, *grad = Program::kReadsGrad ? grad_ : x_;
    const Real *weight = weight_, *bias = bias_;
    const char* next = wanted_.first + begin * wanted_.second;
    const int64_t step = kBlock * wanted_.second;
    for_each_block(begin, end, [&](int64_t at) {
      __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + step / 2, 0, 2), next += step;
      for_each_in_block([&](int i) {
        values[at - begin + i] = converted<Value>(
            f(Element{x[at + i], grad[at + i], weight[at + i], bias[at + i], at, i}));
      });
    });
  }

  // Calls `use(values, first, count)`.
  template <class F, class Use>
  REDUX_INLINE void for_each_leaf(F f, int64_t begin, int64_t end, Use use) const {
    alignas(64) Real values[kBlock + kLeaf];  // A last block may start before its leaf.
    for (int64_t first = begin; first < end; first += kLeaf) {
      const int count = std::min<int64_t>(kLeaf, end - first);
      evaluate(f, first, first + count, values + kBlock);
      use(values + kBlock, first, count);
    }
  }

  const rows::Rows p_;
  const Buffers at_;
  Real* const room_;
  RowStack<Real> stack_;
  const In *x_, *grad_;
  const Real *weight_ = room_, *bias_ = room_;
  const int64_t ahead_ = p_.length > kLongestPrefetched ? 0 : ceil_div<int64_t>(kLeaf, p_.length);
  int64_t index_;
  int passes_;
  std::pair<const char*, int64_t> wanted_;  // A row to prefetch, and the size of its elements.
};

}  // namespace redux::cpu
