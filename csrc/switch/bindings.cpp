// The switch's functions in the Python module of the C++ runtime (bindings/runtime_module.cpp).
#include "bindings/python.h"
// Python.h must come first.
#include "switch/namesakes.cpp"
#include "switch/quick_covers.cpp"
#include "switch/twins.cpp"
#include "switch/whole_vectors.cpp"

namespace redux::bindings {
namespace {

// The fields of a RouteOptions.
PyObject* set_route(PyObject*, PyObject* args) {
  const char *op, *key, *namesake, *out_overload;
  int layers, only_floats, native_layers;
  if (!PyArg_ParseTuple(args, "ssipiss", &op, &key, &layers, &only_floats, &native_layers,
                        &namesake, &out_overload)) {
    return nullptr;
  }
  return reporting_errors([&] {
    runtime::set_route({op, key, layers, bool(only_floats), native_layers, namesake, out_overload});
  });
}

PyObject* switch_layers(PyObject*, PyObject* args) {
  int layers;
  if (!PyArg_ParseTuple(args, "i", &layers)) return nullptr;
  return reporting_errors([&] { runtime::switch_layers(layers); });
}

PyObject* count_definitions(PyObject*, PyObject*) {
  return PyLong_FromLongLong(runtime::count_definitions());
}

PyMethodDef switch_methods[] = {
    {"set_route", set_route, METH_VARARGS, nullptr},
    {"switch_layers", switch_layers, METH_VARARGS, nullptr},
    {"count_definitions", count_definitions, METH_NOARGS, nullptr},
    {},
};

}  // namespace
}  // namespace redux::bindings
