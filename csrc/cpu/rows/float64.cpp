// Compiles the row operators whose arithmetic is in float64. threads.h has the code. The two types
// have a file each, so that they build in parallel.
#include "cpu/rows/threads.h"

namespace redux::cpu {
namespace {

const RegisterLauncher launcher("rows_float64", unpacking<rows::Rows, launch_rows<double>>);

}  // namespace
}  // namespace redux::cpu
