#include "cuda/rows/kernel.cuh"

namespace redux::cuda {
template const void* find_rows_kernel<BFloat16>(RowsKernel, const rows::Rows&);
}
