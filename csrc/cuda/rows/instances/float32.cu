#include "cuda/rows/kernel.cuh"

namespace redux::cuda {
template const void* find_rows_kernel<float>(RowsKernel, const rows::Rows&);
}
