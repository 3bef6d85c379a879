#include "cuda/rows/kernel.cuh"

namespace redux::cuda {
template const void* find_rows_kernel<Half>(RowsKernel, const rows::Rows&);
}
