// Compiles the row kernels for float16 inputs. Each dtype has a file, so that they build in
// parallel.
#include "cuda/rows/kernel.cuh"

namespace redux::cuda {
template const void* find_rows_kernel<Half>(RowsKernel, const rows::Rows&);
}
