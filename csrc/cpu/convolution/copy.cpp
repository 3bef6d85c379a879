// Copies a convolution's operand so that its channels are the fastest dim. That is a batch of
// transpositions, which `copy` (matrices.h) does in vectors, and torch's own copy does by element.
#include "cpu/convolution/params.h"
#include "cpu/matrices/matrices.h"
#include "cpu/parallel.h"

namespace redux::cpu {
namespace {

constexpr int64_t kRowsOfATask = 256;

const char* copy_matrices(const CopyParams& params, void* const* buffers, void* /*stream*/) {
  const int64_t outer = params.sizes[0], inner = params.sizes[1];
  const int64_t rows = params.sizes[2], columns = params.sizes[3];
  const Scalar wide = params.element == Scalar::kF64 ? Scalar::kF64 : Scalar::kF32;
  const int64_t tasks_down = ceil_div(rows, kRowsOfATask);
  const auto run = [&](int64_t first, int64_t end) {
    for (int64_t task = first; task < end; ++task) {
      const int64_t matrix = task / tasks_down, row = task % tasks_down * kRowsOfATask;
      const auto part = [&](void* data, Scalar dtype, const int64_t* strides) {
        const int64_t offset = matrix / inner * strides[0] + matrix % inner * strides[1];
        return View{data, dtype, strides[2], strides[3]}.moved(offset).from(row, 0);
      };
      copy(part(buffers[0], params.element, params.source_strides),
           part(buffers[1], wide, params.target_strides), std::min(kRowsOfATask, rows - row),
           columns);
    }
  };
  return parallel_for(outer * inner * tasks_down, std::min(rows, kRowsOfATask) * columns, run);
}

const RegisterLauncher launcher("copy_matrices", unpacking<CopyParams, copy_matrices>);

}  // namespace
}  // namespace redux::cpu
