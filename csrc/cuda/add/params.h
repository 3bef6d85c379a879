// What Python (`_operators/add/cuda.py`) passes to the kernels in add.cu.
#pragma once

#include "common/add_geometry.h"
#include "cuda/launch.h"

namespace redux::cuda {

// A flat add has one dim, along which every tensor has a stride of 1. Aligned means to 16 bytes.
enum class AddKernel : int64_t {
  kFlatVectors,  // Flat, with all three tensors aligned.
  kFlatShifted,  // Flat, with small elements, an aligned `out` and misaligned inputs.
  kFlatScalars,  // Any other flat add.
  kVectors,      // Each tensor has aligned vectors along the fastest dim, or is broadcast along it.
  kScalars,      // Any strides.
  kTiles,        // `right` is transposed against `out`.
};

// A kernel divides the result into units: 16-byte vectors, single elements, or square tiles.
struct AddParams {
  AddKernel kernel;
  LaunchConfig config;
  Scalar element;  // The dtype of all three tensors.
  AddGeometry geometry;
  int64_t units;  // How many there are in all.
  Divisor units_per_dim[kAddRank];
};

}  // namespace redux::cuda
