// The launcher as a Python module, on the stable ABIs of Python and torch. The ops are defined in Python, and call it
// directly: a second trip through torch's dispatcher would cost as much as the launch.
#include <Python.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include <optional>
#include <string>
#include <vector>

#include "launcher/launcher.h"

namespace {

template <typename Value, typename Convert>
std::vector<Value> unpack(PyObject* tuple, Convert convert) {
  std::vector<Value> values(PyTuple_Size(tuple));
  for (size_t i = 0; i < values.size(); ++i) values[i] = convert(PyTuple_GetItem(tuple, i));
  return values;
}

// The error, if there is one.
std::optional<std::string> launch_on_current_stream(int kernel, int device, std::span<int64_t> integers,
                                                    std::span<float> floats) {
  try {
    const torch::stable::accelerator::DeviceGuard guard(device);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    attention::launch_kernel(kernel, device, static_cast<cudaStream_t>(stream), integers, floats);
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  }
}

PyObject* find_kernel(PyObject*, PyObject* arguments) {
  const char* name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return nullptr;
  return PyLong_FromLong(attention::find_kernel(name));
}

PyObject* launch(PyObject*, PyObject* arguments) {
  int kernel, device;
  PyObject *integer_tuple, *float_tuple;
  if (!PyArg_ParseTuple(arguments, "iiO!O!", &kernel, &device, &PyTuple_Type, &integer_tuple, &PyTuple_Type,
                        &float_tuple)) {
    return nullptr;
  }
  auto integers = unpack<int64_t>(integer_tuple, PyLong_AsLongLong);
  auto floats = unpack<float>(float_tuple, PyFloat_AsDouble);
  if (PyErr_Occurred()) return nullptr;

  // A launch blocks while the stream's queue is full.
  PyThreadState* state = PyEval_SaveThread();
  const auto error = launch_on_current_stream(kernel, device, integers, floats);
  PyEval_RestoreThread(state);
  if (!error) return Py_BuildValue("");
  PyErr_SetString(PyExc_RuntimeError, error->c_str());
  return nullptr;
}

PyMethodDef methods[] = {
    {"find_kernel", find_kernel, METH_VARARGS, "(name) -> index, or -1"},
    {"launch", launch, METH_VARARGS, "(index, device, integers, floats)"},
    {},
};

}  // namespace

// One more level of macros, so that the build's name is expanded before it is pasted.
#define PASTE(a, b) a##b
#define QUOTE(name) #name
#define DEFINE_MODULE(name)                                                                    \
  PyMODINIT_FUNC PASTE(PyInit_, name)() {                                                      \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, QUOTE(name), nullptr, 0, methods}; \
    return PyModule_Create(&definition);                                                       \
  }

DEFINE_MODULE(TORCH_EXTENSION_NAME)
