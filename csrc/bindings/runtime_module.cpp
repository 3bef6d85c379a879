// The Python module of the C++ runtime, which repeats operator calls without entering Python.
// Python hands it *plans*, which are the launches and result layouts of one call (runtime/plans.h),
// and *routes*, which say where the calls of torch's own operators go (switch/routes.h).
//
// It is compiled as one unit with all the sources that it includes, since each of them would spend
// longer on torch's headers than on its own code.
#include "bindings/python.h"
// Python.h must come first.
#include "runtime/any_shape.cpp"
#include "runtime/backward.cpp"
#include "runtime/execute.cpp"
#include "runtime/kernel.cpp"
#include "runtime/plans.cpp"
#include "runtime/triton.cpp"
#include "switch/arange.cpp"
#include "switch/batch_norms.cpp"
#include "switch/indexed_writes.cpp"
#include "switch/padded_elementwise.cpp"
#include "switch/redirect.cpp"
#include "switch/routes.cpp"

namespace redux::bindings {
namespace {

// The `read_` functions parse the nested tuples that torch_reduce_ops/_runtime/cpp_runtime.py
// writes. They set a Python error on failure, which `remember` checks once at the end.

template <class Read>
auto read_vector(PyObject* tuple, Read read) {
  std::vector<decltype(read(tuple))> items;
  for (Py_ssize_t index = 0; index < PyTuple_Size(tuple); ++index) {
    items.push_back(read(PyTuple_GetItem(tuple, index)));
  }
  return items;
}

int64_t read_integer(PyObject* number) { return PyLong_AsLongLong(number); }

int64_t integer_at(PyObject* tuple, int index) {
  return read_integer(PyTuple_GetItem(tuple, index));
}

// Takes a `bytes` or a `str`.
std::string read_string(PyObject* object) {
  const char* data = "";
  Py_ssize_t size = 0;
  PyArg_Parse(object, "s#", &data, &size);
  return std::string(data, size);
}

// Takes (sizes, strides, dtype).
runtime::Layout read_layout(PyObject* fields) {
  return {read_vector(PyTuple_GetItem(fields, 0), read_integer),
          read_vector(PyTuple_GetItem(fields, 1), read_integer),
          c10::ScalarType(integer_at(fields, 2))};
}

// Takes (buffer number, byte offset, layout) for a tensor, or else a bool, an int, a float or None.
runtime::StepArgument read_argument(PyObject* object) {
  if (PyTuple_Check(object)) {
    return {integer_at(object, 0), integer_at(object, 1), read_layout(PyTuple_GetItem(object, 2))};
  }
  runtime::StepArgument argument;
  if (PyBool_Check(object)) {
    argument.constant = object == Py_True;
  } else if (PyLong_Check(object)) {
    argument.constant = read_integer(object);
  } else if (object != Py_None) {
    argument.constant = PyFloat_AsDouble(object);
  }
  return argument;
}

// Takes (name, overload, arguments) for one of torch's operators, or (launcher's address, packed
// parameters, arguments) for a kernel. A launcher's address of 0 selects `launch_triton`.
runtime::Step read_step(PyObject* fields) {
  PyObject* action = PyTuple_GetItem(fields, 0);
  const std::string detail = read_string(PyTuple_GetItem(fields, 1));
  auto arguments = read_vector(PyTuple_GetItem(fields, 2), read_argument);
  if (PyUnicode_Check(action)) {
    auto& dispatcher = c10::Dispatcher::singleton();
    return {dispatcher.findSchemaOrThrow(read_string(action).c_str(), detail.c_str()),
            /*launcher=*/nullptr, /*params=*/"", std::move(arguments)};
  }
  const auto launcher = reinterpret_cast<Launcher>(PyLong_AsVoidPtr(action));
  return {std::nullopt, launcher ? launcher : runtime::launch_triton, detail, std::move(arguments)};
}

runtime::Input read_input(PyObject* fields) {
  return {integer_at(fields, 0), integer_at(fields, 1), integer_at(fields, 2)};
}

c10::IValue read_optional_flags(PyObject* tuple) {
  if (tuple == Py_None) return {};
  return read_vector(tuple, [](PyObject* flag) { return flag == Py_True; });
}

// Python owns a Handle, and the plan stays in the table of plans until the Handle is destroyed.
struct Handle {
  std::string key;
  std::shared_ptr<const runtime::Plan> plan;  // Owned, so that no later plan can get its address.
  ~Handle() { runtime::forget(key, plan.get()); }
};

// Takes a key and the fields of a Plan, and returns a capsule that owns the plan's Handle.
PyObject* remember(PyObject*, PyObject* args) {
  PyObject *key, *steps, *inputs, *results, *sizes, *broadcast_gradient;
  long long scratch_bytes;
  const char *node_name, *call_text;
  unsigned long long measure = 0;
  int device_index, saves_results, keepdim = false;
  if (!PyArg_ParseTuple(args, "SOLiOO(ssOpO)|(Kp)", &key, &steps, &scratch_bytes, &device_index,
                        &inputs, &results, &node_name, &call_text, &sizes, &saves_results,
                        &broadcast_gradient, &measure, &keepdim)) {
    return nullptr;
  }
  const auto plan = std::make_shared<runtime::Plan>(runtime::Plan{
      read_vector(steps, read_step),
      scratch_bytes,
      device_index < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, device_index),
      read_vector(inputs, read_input),
      read_vector(results, read_layout),
      {node_name, call_text, read_vector(sizes, read_integer), bool(saves_results),
       read_optional_flags(broadcast_gradient)},
      {reinterpret_cast<Launcher>(measure), bool(keepdim)}});
  if (PyErr_Occurred()) return nullptr;
  auto* handle = new Handle{read_string(key), plan};
  runtime::remember(handle->key, plan);
  return PyCapsule_New(handle, nullptr, [](PyObject* capsule) {
    delete static_cast<Handle*>(PyCapsule_GetPointer(capsule, nullptr));
  });
}

// Takes the arguments of `runtime::register_kernel`, in order.
PyObject* register_kernel(PyObject*, PyObject* args) {
  const char *op, *overload;
  int differentiable, elementwise;
  unsigned long long current_stream;
  if (!PyArg_ParseTuple(args, "ssppK", &op, &overload, &differentiable, &elementwise,
                        &current_stream)) {
    return nullptr;
  }
  return reporting_errors([&] {
    runtime::register_kernel(op, overload, differentiable, elementwise,
                             reinterpret_cast<void*>(current_stream));
  });
}

PyObject* set_preference(PyObject*, PyObject* args) {
  const char* entered;
  if (!PyArg_ParseTuple(args, "z", &entered)) return nullptr;
  return reporting_errors([&] { runtime::set_preference(entered); });
}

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

PyMethodDef methods[] = {
    {"set_preference", set_preference, METH_VARARGS, nullptr},
    {"remember", remember, METH_VARARGS, nullptr},
    {"register_kernel", register_kernel, METH_VARARGS, nullptr},
    {"set_route", set_route, METH_VARARGS, nullptr},
    {"activate_layers", activate_layers, METH_VARARGS, nullptr},
    {"count_definitions", count_definitions, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, C10_STRINGIZE(TORCH_EXTENSION_NAME), nullptr, -1,
                          methods};

}  // namespace
}  // namespace redux::bindings

// The module's name holds the version of torch.
PyMODINIT_FUNC C10_CONCATENATE(PyInit_, TORCH_EXTENSION_NAME)() {
  return PyModule_Create(&redux::bindings::definition);
}
