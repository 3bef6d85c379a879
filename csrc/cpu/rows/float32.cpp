// The row operators whose arithmetic is in float32.
#include "cpu/rows/params.h"
#include "cpu/rows/threads.h"

namespace redux::cpu {
namespace {

const char* run_rows(const RowsParams& params, void* const* buffers, void*) {
  return run_rows_in<float>(params.rows, buffers);
}

const RegisterLauncher launcher("rows_float32", unpacking<RowsParams, run_rows>);

}  // namespace
}  // namespace redux::cpu
