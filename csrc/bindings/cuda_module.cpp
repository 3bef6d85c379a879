#include "bindings/python.h"
#include "cuda/launch.h"

namespace redux::bindings {
namespace {

PyObject* raise(cudaError_t error) {
  cudaGetLastError();  // Reported here, so the next call must not see it again.
  return PyErr_Format(PyExc_RuntimeError, "CUDA error: %s", cudaGetErrorString(error));
}

// (plan, three buffers, stream). A launch blocks while the device's queue is full.
template <class Plan, auto kLaunch>
PyObject* launch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Plan plan;
  void* at[4];
  if (!parse(args, count, plan, at)) return nullptr;
  const cudaError_t error = without_gil(
      [&] { return kLaunch(plan, at[0], at[1], at[2], static_cast<cudaStream_t>(at[3])); });
  if (error != cudaSuccess) return raise(error);
  return Py_NewRef(Py_None);
}

PyObject* query_device(PyObject*, PyObject* const*, Py_ssize_t) {
  int architecture = 0, cluster_blocks = 0;
  const cudaError_t error = cuda::query_device(&architecture, &cluster_blocks);
  return error == cudaSuccess ? Py_BuildValue("ii", architecture, cluster_blocks) : raise(error);
}

bool try_reduce(const cuda::ReducePlan& plan, const Buffers& at, void* stream) {
  return cuda::launch_reduce(plan, at.input, at.out, at.scratch, cudaStream_t(stream)) ==
         cudaSuccess;
}

bool try_add(const cuda::AddPlan& plan, const Buffers& at, void* stream) {
  return cuda::launch_add(plan, at.input, at.other, at.out, cudaStream_t(stream)) == cudaSuccess;
}

PyMethodDef methods[] = {
    method("launchers",
           launchers<launcher<cuda::ReducePlan, try_reduce>, launcher<cuda::AddPlan, try_add>>),
    method("reduce", launch<cuda::ReducePlan, cuda::launch_reduce>),
    method("add", launch<cuda::AddPlan, cuda::launch_add>),
    method("query_device", query_device),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda_kernels", nullptr, -1, methods};

}  // namespace
}  // namespace redux::bindings

PyMODINIT_FUNC PyInit__cuda_kernels() { return PyModule_Create(&redux::bindings::definition); }
