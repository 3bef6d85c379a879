#include "bindings/python.h"
// Python.h must come first.
#include <torch/csrc/stable/c/shim.h>

#include "cpu/launch.h"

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

PyObject* report(cpu::Status status) {
  if (status == cpu::Status::kDone) return Py_NewRef(Py_None);
  if (status == cpu::Status::kOutOfMemory) return PyErr_NoMemory();
  return PyErr_Format(PyExc_RuntimeError, "torch_reduce_ops: a CPU kernel could not be run");
}

// (plan, input, out)
template <class Plan, auto kRun>
PyObject* reduce(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Plan plan;
  void* at[2];
  if (!parse(args, count, plan, at)) return nullptr;
  return report(without_gil([&] { return kRun(plan, at[0], at[1]); }));
}

PyObject* add(PyObject*, PyObject* const* args, Py_ssize_t count) {
  cpu::AddPlan plan;
  void* at[3];
  if (!parse(args, count, plan, at)) return nullptr;
  return report(without_gil([&] { return cpu::run_add(plan, at[0], at[1], at[2]); }));
}

bool try_reduce(const cpu::ReducePlan& plan, const Buffers& at, void*) {
  return cpu::run_reduce(plan, at.input, at.out) == cpu::Status::kDone;
}

bool try_add(const cpu::AddPlan& plan, const Buffers& at, void*) {
  return cpu::run_add(plan, at.input, at.other, at.out) == cpu::Status::kDone;
}

PyMethodDef methods[] = {
    method("launchers",
           launchers<launcher<cpu::ReducePlan, try_reduce>, launcher<cpu::AddPlan, try_add>>),
    method("reduce", reduce<cpu::ReducePlan, cpu::run_reduce>),
    method("fold", reduce<cpu::FoldPlan, cpu::run_fold>),
    method("add", add),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu_kernels", nullptr, -1, methods};

}  // namespace
}  // namespace redux::bindings

PyMODINIT_FUNC PyInit__cpu_kernels() { return PyModule_Create(&redux::bindings::definition); }
