#pragma once

#include "common/rows/problem.h"

namespace redux::cpu {

struct RowsParams {
  rows::Rows rows;
};

}  // namespace redux::cpu
