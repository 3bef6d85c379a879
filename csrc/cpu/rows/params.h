// The parameters of the CPU's row launchers, which _operators/rows/cpu.py packs.
#pragma once

#include "common/rows/problem.h"

namespace redux::cpu {

struct RowsParams {
  rows::Rows rows;
};

}  // namespace redux::cpu
