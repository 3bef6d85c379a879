#pragma once

#include "cuda/rows/params.h"

namespace redux::cuda {

struct RowsArgs : RowsParams {
  rows::Buffers at;
};

}  // namespace redux::cuda
