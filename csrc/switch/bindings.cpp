// The switch's part of the C++ runtime: its sources, and its functions in the Python module. It is
// compiled as a part of bindings/runtime_module.cpp.
#include "bindings/python.h"
// Python.h must come first.
#include "switch/arange.cpp"
#include "switch/indexed_writes.cpp"
#include "switch/padded_elementwise.cpp"
#include "switch/redirect.cpp"
#include "switch/routes.cpp"

namespace redux::bindings {
namespace {

// Takes the fields of a RouteOptions, in order.
PyObject* set_route(PyObject*, PyObject* args) {
  const char *op, *key, *fast_path, *fast_path_target;
  int layers, only_floats, fast_path_layer;
  if (!PyArg_ParseTuple(args, "ssipiss", &op, &key, &layers, &only_floats, &fast_path_layer,
                        &fast_path, &fast_path_target)) {
    return nullptr;
  }
  return reporting_errors([&] {
    the_switch::set_route(
        {op, key, layers, bool(only_floats), fast_path_layer, fast_path, fast_path_target});
  });
}

PyObject* activate_layers(PyObject*, PyObject* args) {
  int layers;
  if (!PyArg_ParseTuple(args, "i", &layers)) return nullptr;
  return reporting_errors([&] { the_switch::activate_layers(layers); });
}

PyObject* count_definitions(PyObject*, PyObject*) {
  return PyLong_FromLongLong(the_switch::count_definitions());
}

PyMethodDef switch_methods[] = {
    {"set_route", set_route, METH_VARARGS, nullptr},
    {"activate_layers", activate_layers, METH_VARARGS, nullptr},
    {"count_definitions", count_definitions, METH_NOARGS, nullptr},
    {},
};

}  // namespace
}  // namespace redux::bindings
