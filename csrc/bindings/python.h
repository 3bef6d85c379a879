// What the package's Python modules in C++ share.
//
// The libraries of kernels use only Python's limited API, and take parameters as bytes and tensors
// as addresses. So they depend neither on the version of Python nor on torch's C++ ABI. Each one
// exports *launchers*: C++ functions with a common signature that run a kernel (common/launcher.h).
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "common/launcher.h"

namespace redux::bindings {

// Runs `work` and returns None, or raises the C++ exception that it throws as a RuntimeError.
template <class Work>
PyObject* reporting_errors(Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return Py_NewRef(Py_None);
}

// Returns a dict from the name of each of this library's launchers to its address.
inline PyObject* list_launchers(PyObject*, PyObject* const*, Py_ssize_t) {
  PyObject* by_name = PyDict_New();
  for (const auto& [name, launcher] : launchers()) {
    PyObject* address = PyLong_FromVoidPtr(reinterpret_cast<void*>(launcher));
    if (by_name && (!address || PyDict_SetItemString(by_name, name.c_str(), address))) {
      Py_CLEAR(by_name);
    }
    Py_XDECREF(address);
  }
  return by_name;
}

// Calls a launcher, with the GIL released. From Python it is `launch(params, launcher, stream,
// *buffers)`, where `params` is a `bytes` and the rest are addresses. A wrong number of arguments
// means that this library was built from other sources than the Python code.
inline PyObject* launch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  char* params = nullptr;
  Py_ssize_t size = 0;
  void* addresses[2 + kMaxBuffers] = {};
  if (count < 3 || count > 3 + kMaxBuffers) return PyErr_Format(PyExc_RuntimeError, kOutOfDate);
  PyBytes_AsStringAndSize(args[0], &params, &size);
  for (int i = 1; i < count; ++i) addresses[i - 1] = PyLong_AsVoidPtr(args[i]);
  if (PyErr_Occurred()) return nullptr;

  PyThreadState* state = PyEval_SaveThread();
  const auto launcher = reinterpret_cast<Launcher>(addresses[0]);
  const char* error = launcher({params, size_t(size)}, addresses + 2, addresses[1]);
  PyEval_RestoreThread(state);
  if (error == nullptr) return Py_NewRef(Py_None);
  if (std::string_view(error) == kOutOfHostMemory) return PyErr_NoMemory();
  return PyErr_Format(PyExc_RuntimeError, "torch_reduce_ops: a kernel failed to run: %s", error);
}

// Returns the entry of a module's method table for a function that takes positional arguments.
inline PyMethodDef method(const char* name,
                          PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
          nullptr};
}

}  // namespace redux::bindings
