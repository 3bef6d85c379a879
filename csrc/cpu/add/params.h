// The parameters of the CPU's `add`. torch_reduce_ops/_operators/add/cpu.py packs them.
#pragma once

#include "common/add_geometry.h"
#include "common/basics.h"

namespace redux::cpu {

struct AddParams {
  Scalar element;  // The dtype of both inputs and of the result.
  AddGeometry geometry;
};

}  // namespace redux::cpu
