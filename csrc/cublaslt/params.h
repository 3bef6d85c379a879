// The parameters of one matrix product of cuBLASLt. `_backends/cublaslt.py` packs them.
#pragma once

#include <cstdint>

namespace redux::cublaslt {

// A batch of column-major matrices, which is how cuBLASLt sees memory. The strides count elements.
struct Matrices {
  int64_t rows, columns, column_stride, batch_stride;
};

// `d = op(a) @ op(b) + bias`, where `op` may transpose. Every address is a multiple of 16 bytes.
struct MatmulParams {
  int64_t library;       // What `dlopen` returned for the cuBLASLt that torch has loaded.
  int64_t handle;        // A cublasLtHandle_t for the current device.
  int64_t data_type;     // A value of cudaDataType.
  int64_t compute_type;  // A value of cublasComputeType_t.
  int64_t batch;
  Matrices a, b, d;
  int64_t transposes_a, transposes_b;
  // The two ways to add a bias, which has one element for each row of `d`. At most one is set.
  int64_t has_bias_epilogue;
  int64_t has_bias_as_c;  // It is then cuBLASLt's third operand, with a column stride of 0.
  int64_t workspace_bytes;
  int64_t algorithm[8];  // A cublasLtMatmulAlgo_t, which `suggest` ignores.
};

}  // namespace redux::cublaslt
