// The row operators whose arithmetic is in float64.
#include "cpu/rows/params.h"
#include "cpu/rows/threads.h"

namespace redux::cpu {
namespace {

const char* run_rows(const RowsParams& params, void* const* buffers, void*) {
  return run_rows_in<double>(params.rows, buffers);
}

const RegisterLauncher launcher("rows_float64", unpacking<RowsParams, run_rows>);

}  // namespace
}  // namespace redux::cpu
