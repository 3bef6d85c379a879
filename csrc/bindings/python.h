// The libraries of kernels are Python modules on the limited API, and take plans as bytes and
// tensors as addresses. So neither depends on the version of Python, or on torch's C++ ABI.
#pragma once

#include <Python.h>

#include <cstring>

#include "bindings/launcher.h"

namespace redux::bindings {

// Reads `(plan, address, ...)`, or sets a Python error and returns false.
template <class Plan, int kCount>
bool parse(PyObject* const* args, Py_ssize_t count, Plan& plan, void* (&addresses)[kCount]) {
  if (count != 1 + kCount || !PyBytes_Check(args[0]) || PyBytes_Size(args[0]) != sizeof(Plan)) {
    PyErr_SetString(PyExc_RuntimeError,
                    "torch_reduce_ops: the compiled library is out of date; reinstall the package");
    return false;
  }
  std::memcpy(&plan, PyBytes_AsString(args[0]), sizeof(Plan));
  for (int i = 0; i < kCount; ++i) {
    addresses[i] = PyLong_AsVoidPtr(args[1 + i]);
    if (addresses[i] == nullptr && PyErr_Occurred()) return false;
  }
  return true;
}

template <class Work>
auto without_gil(Work work) noexcept {
  PyThreadState* state = PyEval_SaveThread();
  const auto result = work();
  PyEval_RestoreThread(state);
  return result;
}

// The addresses of a library's launchers for a reduction and an add.
template <Launcher kReduce, Launcher kAdd>
PyObject* launchers(PyObject*, PyObject* const*, Py_ssize_t) {
  return Py_BuildValue("KK", reinterpret_cast<unsigned long long>(kReduce),
                       reinterpret_cast<unsigned long long>(kAdd));
}

inline PyMethodDef method(const char* name,
                          PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
          nullptr};
}

}  // namespace redux::bindings
