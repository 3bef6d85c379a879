// The Python module of the library of CPU kernels. It also connects the kernels' parallel loops
// (cpu/parallel.h) to torch's thread pool, through torch's stable C interface.
#include "bindings/python.h"
// Python.h must come first.
#include <torch/csrc/stable/c/shim.h>

#include "cpu/parallel.h"

namespace redux::cpu {

int64_t thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

bool run_in_parallel(int64_t count, int64_t grain, ParallelFunc work, void* context) {
  return torch_parallel_for(0, count, grain, work, context) == AOTI_TORCH_SUCCESS;
}

}  // namespace redux::cpu

namespace redux::bindings {
namespace {

PyMethodDef methods[] = {method("launchers", list_launchers), method("launch", launch), {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu_kernels", nullptr, -1, methods};

}  // namespace
}  // namespace redux::bindings

PyMODINIT_FUNC PyInit__cpu_kernels() { return PyModule_Create(&redux::bindings::definition); }
