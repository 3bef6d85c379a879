// Compiles the row kernels for float32 inputs. Each dtype has a file, so that they build in
// parallel.
#include "cuda/rows/kernel.cuh"

namespace redux::cuda {
template const void* find_rows_kernel<float>(RowsKernel, const rows::Rows&);
}
