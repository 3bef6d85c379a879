// Compiles the row operators whose arithmetic is in float32. threads.h has the code. The two types
// have a file each, so that they build in parallel.
#include "cpu/rows/threads.h"

namespace redux::cpu {
namespace {

const RegisterLauncher launcher("rows_float32", unpacking<rows::Rows, launch_rows<float>>);

}  // namespace
}  // namespace redux::cpu
