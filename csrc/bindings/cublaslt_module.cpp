// The Python module of the library that calls cuBLASLt.
#include "bindings/python.h"

namespace redux::bindings {
namespace {

PyMethodDef methods[] = {method("launchers", list_launchers), method("launch", launch), {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cublaslt_kernels", nullptr, -1, methods};

}  // namespace
}  // namespace redux::bindings

PyMODINIT_FUNC PyInit__cublaslt_kernels() { return PyModule_Create(&redux::bindings::definition); }
