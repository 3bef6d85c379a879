#include "bindings/python.h"
// Python.h must come first.
#include "shortcut/launches.h"
#include "shortcut/triton.h"
#include "shortcut/twins.h"

namespace redux::bindings {
namespace {

struct Remembered {
  std::string key;
  const shortcut::Launches* launches;
};

std::string bytes_of(PyObject* bytes) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  return PyBytes_AsStringAndSize(bytes, &data, &size) == 0 ? std::string(data, size) : "";
}

template <class Convert>
auto vector_of(PyObject* tuple, Convert convert) {
  std::vector<decltype(convert(tuple))> items;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i) {
    items.push_back(convert(PyTuple_GetItem(tuple, i)));
  }
  return items;
}

template <class Work>
PyObject* reporting_errors(Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return Py_NewRef(Py_None);
}

int64_t integer_of(PyObject* number) { return PyLong_AsLongLong(number); }

shortcut::Launch launch_of(PyObject* fields) {
  PyObject* launcher = PyTuple_GetItem(fields, 0);
  return {launcher == Py_None ? shortcut::launch_triton
                              : reinterpret_cast<Launcher>(PyLong_AsVoidPtr(launcher)),
          bytes_of(PyTuple_GetItem(fields, 1))};
}

shortcut::Input input_of(PyObject* fields) {
  return {integer_of(PyTuple_GetItem(fields, 0)), integer_of(PyTuple_GetItem(fields, 1)),
          integer_of(PyTuple_GetItem(fields, 2))};
}

shortcut::Result result_of(PyObject* fields) {
  return {vector_of(PyTuple_GetItem(fields, 0), integer_of),
          vector_of(PyTuple_GetItem(fields, 1), integer_of),
          c10::ScalarType(integer_of(PyTuple_GetItem(fields, 2)))};
}

c10::IValue flags_of(PyObject* tuple) {
  if (tuple == Py_None) return {};
  return vector_of(tuple, [](PyObject* flag) { return flag == Py_True; });
}

// (key, the fields of a Launches). They are remembered for as long as the result lives.
PyObject* remember(PyObject*, PyObject* args) {
  PyObject *key, *in_turn, *inputs, *results, *sizes, *spreads;
  long long scratch_bytes;
  const char *node_name, *call;
  unsigned long long measure = 0;
  int saves_results, keepdim = false;
  if (!PyArg_ParseTuple(args, "SOLOO(ssOpO)|(Kp)", &key, &in_turn, &scratch_bytes, &inputs,
                        &results, &node_name, &call, &sizes, &saves_results, &spreads, &measure,
                        &keepdim)) {
    return nullptr;
  }
  const auto launches = std::make_shared<shortcut::Launches>(shortcut::Launches{
      vector_of(in_turn, launch_of),
      scratch_bytes,
      vector_of(inputs, input_of),
      vector_of(results, result_of),
      {node_name, call, vector_of(sizes, integer_of), bool(saves_results), flags_of(spreads)},
      {reinterpret_cast<Launcher>(measure), bool(keepdim)}});
  if (PyErr_Occurred()) return nullptr;
  auto* remembered = new Remembered{bytes_of(key), launches.get()};
  shortcut::remember(remembered->key, launches);
  return PyCapsule_New(remembered, nullptr, [](PyObject* capsule) {
    const std::unique_ptr<Remembered> owned(
        static_cast<Remembered*>(PyCapsule_GetPointer(capsule, nullptr)));
    shortcut::forget(owned->key, owned->launches);
  });
}

PyObject* register_kernels(PyObject*, PyObject* args) {
  const char* op;
  int differentiable;
  unsigned long long current_stream;
  if (!PyArg_ParseTuple(args, "spK", &op, &differentiable, &current_stream)) return nullptr;
  return reporting_errors([&] {
    shortcut::register_kernels(op, differentiable, reinterpret_cast<void*>(current_stream));
  });
}

// The fields of a RouteOptions.
PyObject* set_route(PyObject*, PyObject* args) {
  const char *op, *key, *namesake, *out_overload;
  int layers, only_floats, native_layers;
  if (!PyArg_ParseTuple(args, "ssipiss", &op, &key, &layers, &only_floats, &native_layers,
                        &namesake, &out_overload)) {
    return nullptr;
  }
  return reporting_errors([&] {
    shortcut::set_route(
        {op, key, layers, bool(only_floats), native_layers, namesake, out_overload});
  });
}

PyObject* switch_layers(PyObject*, PyObject* args) {
  int layers;
  if (!PyArg_ParseTuple(args, "i", &layers)) return nullptr;
  return reporting_errors([&] { shortcut::switch_layers(layers); });
}

PyObject* count_definitions(PyObject*, PyObject*) {
  return PyLong_FromLongLong(shortcut::count_definitions());
}

PyObject* set_preference(PyObject*, PyObject* args) {
  const char* entered;
  if (!PyArg_ParseTuple(args, "z", &entered)) return nullptr;
  return reporting_errors([&] { shortcut::set_preference(entered); });
}

PyMethodDef methods[] = {
    {"set_route", set_route, METH_VARARGS, nullptr},
    {"switch_layers", switch_layers, METH_VARARGS, nullptr},
    {"count_definitions", count_definitions, METH_NOARGS, nullptr},
    {"set_preference", set_preference, METH_VARARGS, nullptr},
    {"remember", remember, METH_VARARGS, nullptr},
    {"register_kernels", register_kernels, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, C10_STRINGIZE(TORCH_EXTENSION_NAME), nullptr, -1,
                          methods};

}  // namespace
}  // namespace redux::bindings

// Its name holds the version of torch.
PyMODINIT_FUNC C10_CONCATENATE(PyInit_, TORCH_EXTENSION_NAME)() {
  return PyModule_Create(&redux::bindings::definition);
}
