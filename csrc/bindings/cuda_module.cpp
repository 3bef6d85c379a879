// The Python module of the library of CUDA kernels.
#include "bindings/python.h"
#include "cuda/launch.h"

namespace redux::bindings {
namespace {

// Returns what `cuda::query_device` (cuda/launch.h) reports, as a tuple of two ints.
PyObject* query_device(PyObject*, PyObject* const*, Py_ssize_t) {
  int architecture = 0, cluster_blocks = 0;
  if (const char* error = cuda::query_device(&architecture, &cluster_blocks)) {
    return PyErr_Format(PyExc_RuntimeError, "CUDA error: %s", error);
  }
  return Py_BuildValue("ii", architecture, cluster_blocks);
}

PyMethodDef methods[] = {
    method("launchers", list_launchers),
    method("launch", launch),
    method("query_device", query_device),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda_kernels", nullptr, -1, methods};

}  // namespace
}  // namespace redux::bindings

PyMODINIT_FUNC PyInit__cuda_kernels() { return PyModule_Create(&redux::bindings::definition); }
