#pragma once

#include "common/add_geometry.h"
#include "cuda/launch.h"

namespace redux::cuda {

enum class AddKernel : int64_t {
  kFlatVectors,
  kFlatShifted,
  kFlatScalars,
  kVectors,
  kScalars,
  kTiles
};

// A kernel works in units: vectors, single elements or tiles.
struct AddParams {
  AddKernel kernel;
  LaunchConfig config;
  Scalar element;
  AddGeometry geometry;
  int64_t units;
  Divisor units_per_dim[kAddRank];
};

}  // namespace redux::cuda
