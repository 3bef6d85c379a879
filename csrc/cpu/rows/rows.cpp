// Row operators on the CPU. A thread widens a row to float32, and each pass over it is a flat loop.
#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "common/rows/formulas.h"
#include "cpu/parallel.h"
#include "cpu/rows/convert.h"
#include "cpu/rows/params.h"

namespace redux::cpu {
namespace {

using rows::Element;

constexpr int64_t kLeaf = 1024;  // Elements whose values are in the L1 cache at once.

// The tree over `count` values. It overwrites them, and `spare` takes half as many.
REDUX_INLINE float tree(float* values, float* spare, int64_t count) {
  for (; count > 1; count = ceil_div<int64_t>(count, 2), std::swap(values, spare)) {
#pragma GCC ivdep
    for (int64_t i = 0; i < count / 2; ++i) spare[i] = values[2 * i] + values[2 * i + 1];
    if (count % 2) spare[count / 2] = values[count - 1];
  }
  return values[0];
}

struct Row {
  const rows::Rows& p;
  const rows::Buffers& at;
  float* own;  // Room for one row.
  const float *x, *grad, *weight, *bias;
  int64_t index;

  REDUX_INLINE float n() const { return float(p.length); }
  REDUX_INLINE float constant() const { return float(p.constant); }
  REDUX_INLINE float row_grad() const { return at.row_grad[index]; }

  // Python has checked the range; this keeps a target that changed since from being an address.
  REDUX_INLINE int64_t target() const {
    const int64_t target = at.target[index];
    return target == p.ignore_index || target >= p.length ? -1 : target;
  }

  REDUX_INLINE float at_column(int64_t column) const { return x[column]; }

  template <class F>
  REDUX_INLINE void evaluate(F f, int64_t first, int count, float* values) const {
    const float *xs = x + first, *grads = grad + first, *weights = weight + first,
                *biases = bias + first;
    const int64_t start = first;
#pragma GCC ivdep
    for (int i = 0; i < count; ++i)
      values[i] = f(Element{xs[i], grads[i], weights[i], biases[i], start + i});
  }

  template <class Leaf>
  REDUX_INLINE void for_each_leaf(int64_t begin, int64_t end, Leaf leaf) const {
    for (int64_t first = begin; first < end; first += kLeaf)
      leaf(first, int(std::min(kLeaf, end - first)));
  }

  template <class F>
  REDUX_INLINE float max(F f) const {
    // As integers, floats of either sign can be put in order, and the compiler vectorizes those.
    int32_t greatest = INT32_MIN, has_nan = 0;
    const auto in_order = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    for (int64_t i = 0; i < p.length; ++i) {
      const float value = f(Element{x[i]});
      greatest = std::max(greatest, in_order(same_bits<int32_t>(value)));
      has_nan |= value != value;
    }
    return has_nan ? NAN : same_bits<float>(in_order(greatest));
  }

  template <class F>
  REDUX_INLINE float sum(F f) const {
    float total = 0, values[kLeaf], spare[kLeaf / 2], leaves[kChunk / kLeaf];
    for (int64_t chunk = 0; chunk < p.length; chunk += kChunk) {
      int filled = 0;
      for_each_leaf(chunk, std::min(chunk + kChunk, p.length), [&](int64_t first, int count) {
        evaluate(f, first, count, values);
        leaves[filled++] = tree(values, spare, count);
      });
      total += tree(leaves, spare, filled);
    }
    return total;
  }

  template <class F>
  REDUX_INLINE auto keep(F f) {
    for_each_leaf(0, p.length,
                  [&](int64_t first, int count) { evaluate(f, first, count, own + first); });
    x = own;
    return REDUX_EACH(e.x);
  }

  template <class F>
  REDUX_INLINE void write(F f) const {
    write_to(at.out, p.result, f);
  }

  template <class F>
  REDUX_INLINE void write_weight_terms(F f) const {
    if (at.weight_terms) write_to(at.weight_terms, Scalar::kF32, f);
  }

  REDUX_INLINE void write_one(float value) const {
    store_floats(&value, at.out, p.result, index, 1);
  }

  template <class F>
  REDUX_INLINE void write_to(void* out, Scalar dtype, F f) const {
    for_each_leaf(0, p.length, [&](int64_t first, int count) {
      const int64_t offset = index * p.length + first;
      float values[kLeaf];
      evaluate(f, first, count, dtype == Scalar::kF32 ? static_cast<float*>(out) + offset : values);
      if (dtype != Scalar::kF32) store_floats(values, out, dtype, offset, count);
    });
  }
};

template <class Program>
REDUX_INLINE void run_row(Row* row) {
  Program::run(*row);
}

template <class Program>
const char* run_all(const rows::Rows& p, const rows::Buffers& at) {
  const auto run = vectorized<run_row<Program>>();
  const int64_t n = p.length, arrays = Program::kNorm ? 4 : Program::kReadsGrad ? 2 : 1;
  std::atomic<bool> out_of_memory{false};
  const char* error = parallel_for(p.count, n, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<float[]> room(new (std::nothrow) float[arrays * n]);
    if (!room) return void(out_of_memory = true);
    Row row{p, at, &room[0], &room[0], &room[0], &room[0], &room[0]};
    const auto parameter = [&](const void* given, Scalar dtype, float neutral, float* spare) {
      if (given == nullptr) std::fill_n(spare, n, neutral);
      return given ? as_floats(given, dtype, 0, n, spare) : spare;
    };
    if constexpr (Program::kNorm) {
      row.weight = parameter(at.weight, p.weight, 1.0f, &room[2 * n]);
      row.bias = parameter(at.bias, p.bias, -0.0f, &room[3 * n]);
    }
    for (row.index = begin; row.index < end; ++row.index) {
      row.x = as_floats(at.input, p.element, row.index * p.input_stride, n, row.own);
      if constexpr (Program::kReadsGrad) {
        row.grad = as_floats(at.grad, p.element, row.index * p.grad_stride, n, &room[n]);
      }
      run(&row);
    }
  });
  return out_of_memory ? kOutOfHostMemory : error;
}

const char* run_rows(const RowsParams& params, void* const* buffers, void*) {
  const rows::Buffers at(params.rows.places, buffers);
  return visit_program(params.rows,
                       [&](auto program) { return run_all<decltype(program)>(params.rows, at); });
}

const RegisterLauncher launcher("rows", unpacking<RowsParams, run_rows>);

}  // namespace
}  // namespace redux::cpu
