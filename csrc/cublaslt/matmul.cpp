// The two launchers of the `cublaslt` backend. One lists the algorithms that cuBLASLt suggests for
// a product, and the other runs one of them.
//
// This library calls the cuBLASLt that torch has loaded, and is built without CUDA's headers. So it
// declares the few types and constants that it needs.
#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/launcher.h"
#include "cublaslt/params.h"

namespace redux::cublaslt {
namespace {

// The sizes of cublasLtMatmulDescOpaque_t, and of the opaque types of a layout and a preference.
using Description = uint64_t[32];
using Layout = uint64_t[8];
using Preference = uint64_t[8];

// A cublasLtMatmulHeuristicResult_t.
struct Suggestion {
  int64_t algorithm[8];
  size_t workspace_bytes;
  int32_t status;
  float waves;
  int32_t reserved[4];
};

constexpr int kFloat32 = 0, kFloat64 = 1;  // Values of cudaDataType.
constexpr int kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBias = 8;  // Of a Description.
constexpr int kBatch = 5, kBatchStride = 6;                                // Of a Layout.
constexpr int kMostWorkspace = 1, kAlignments[] = {5, 6, 7, 8};            // Of a Preference.
constexpr int kPlainEpilogue = 1, kBiasEpilogue = 4;
constexpr int kNotSupported = 15;  // A value of cublasStatus_t.
constexpr int kMostSuggestions = 8;
constexpr uint32_t kAlignment = 16;

// Calls the function of this name, whose parameters must have exactly the arguments' types.
#define REDUX_CALL(matmul, name, ...)                                                      \
  [&](auto... arguments) {                                                                 \
    static void* const function = dlsym(reinterpret_cast<void*>((matmul).library), #name); \
    return reinterpret_cast<int (*)(decltype(arguments)...)>(function)(arguments...);      \
  }(__VA_ARGS__)

// While this lives, the thread may make calls that would otherwise break another thread's capture
// of a CUDA graph. cuBLASLt may make one when a thread first enters it.
class DespiteCaptures {
 public:
  DespiteCaptures() { exchange(); }
  ~DespiteCaptures() { exchange(); }

 private:
  void exchange() {
    static void* const function =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuThreadExchangeStreamCaptureMode");
    reinterpret_cast<int (*)(int*)>(function)(&mode_);
  }

  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

// What both launchers hand to cuBLASLt. It lives on the stack, so threads share nothing.
struct Descriptors {
  Description description;
  Layout a, b, c, d;
  int status = 0;  // It is nonzero if any step has failed.

  Descriptors(const MatmulParams& matmul, const void* bias) {
    const int scale_type = matmul.data_type == kFloat64 ? kFloat64 : kFloat32;
    status |= REDUX_CALL(matmul, cublasLtMatmulDescInit_internal, description, sizeof(description),
                         int(matmul.compute_type), scale_type);
    const auto set = [&](int attribute, auto value) {
      status |= REDUX_CALL(matmul, cublasLtMatmulDescSetAttribute, description, attribute, &value,
                           sizeof(value));
    };
    set(kTransposeA, int32_t(matmul.transposes_a));
    set(kTransposeB, int32_t(matmul.transposes_b));
    set(kEpilogue, matmul.has_bias_epilogue ? kBiasEpilogue : kPlainEpilogue);
    if (matmul.has_bias_epilogue) set(kBias, bias);
    const auto describe = [&](Layout& layout, const Matrices& matrices) {
      const int32_t batch = matmul.batch;
      status |= REDUX_CALL(matmul, cublasLtMatrixLayoutInit_internal, layout, sizeof(layout),
                           int(matmul.data_type), matrices.rows, matrices.columns,
                           matrices.column_stride);
      status |= REDUX_CALL(matmul, cublasLtMatrixLayoutSetAttribute, layout, kBatch, &batch,
                           sizeof(batch));
      status |= REDUX_CALL(matmul, cublasLtMatrixLayoutSetAttribute, layout, kBatchStride,
                           &matrices.batch_stride, sizeof(matrices.batch_stride));
    };
    describe(a, matmul.a);
    describe(b, matmul.b);
    describe(c, matmul.has_bias_as_c ? Matrices{matmul.d.rows, matmul.d.columns, 0, 0} : matmul.d);
    describe(d, matmul.d);
  }
};

// Writes the number of suggestions to the first buffer, and then the algorithm and the bytes of
// workspace of each, best first.
const char* suggest(const MatmulParams& matmul, void* const* buffers, void*) {
  const DespiteCaptures relaxed;
  // A search looks only at the alignment of the bias, and never reads it.
  Descriptors descriptors(matmul, reinterpret_cast<void*>(kAlignment));
  Preference preference;
  int status = descriptors.status;
  status |=
      REDUX_CALL(matmul, cublasLtMatmulPreferenceInit_internal, preference, sizeof(preference));
  const auto prefer = [&](int attribute, auto value) {
    status |= REDUX_CALL(matmul, cublasLtMatmulPreferenceSetAttribute, preference, attribute,
                         &value, sizeof(value));
  };
  prefer(kMostWorkspace, matmul.workspace_bytes);
  for (const int attribute : kAlignments) prefer(attribute, kAlignment);
  if (status) return "cuBLASLt refuses the description of a product";

  Suggestion suggestions[kMostSuggestions];
  int count = 0;
  status = REDUX_CALL(matmul, cublasLtMatmulAlgoGetHeuristic, matmul.handle,
                      descriptors.description, descriptors.a, descriptors.b, descriptors.c,
                      descriptors.d, preference, kMostSuggestions, suggestions, &count);
  if (status && status != kNotSupported) return "cuBLASLt failed to suggest an algorithm";
  int64_t* word = static_cast<int64_t*>(buffers[0]);
  *word++ = count;
  for (int index = 0; index < count; ++index) {
    word = std::copy_n(suggestions[index].algorithm, 8, word);
    *word++ = suggestions[index].workspace_bytes;
  }
  return nullptr;
}

// The buffers are a, b, the bias, d and the workspace.
const char* multiply(const MatmulParams& matmul, void* const* buffers, void* stream) {
  const DespiteCaptures relaxed;
  Descriptors descriptors(matmul, buffers[2]);
  const double wide[] = {1, double(matmul.has_bias_as_c)};
  const float narrow[] = {1, float(matmul.has_bias_as_c)};
  const bool is_wide = matmul.data_type == kFloat64;
  const void* alpha = is_wide ? static_cast<const void*>(&wide[0]) : &narrow[0];
  const void* beta = is_wide ? static_cast<const void*>(&wide[1]) : &narrow[1];
  const bool failed =
      descriptors.status ||
      REDUX_CALL(matmul, cublasLtMatmul, matmul.handle, descriptors.description, alpha, buffers[0],
                 descriptors.a, buffers[1], descriptors.b, beta,
                 buffers[matmul.has_bias_as_c ? 2 : 3], descriptors.c, buffers[3], descriptors.d,
                 matmul.algorithm, buffers[4], matmul.workspace_bytes, stream);
  return failed ? "cuBLASLt refuses the product" : nullptr;
}

const RegisterLauncher kLaunchers[] = {{"suggest", unpacking<MatmulParams, suggest>},
                                       {"multiply", unpacking<MatmulParams, multiply>}};

}  // namespace
}  // namespace redux::cublaslt
