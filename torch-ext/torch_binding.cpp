// The launcher as a Python module, on the stable ABIs of Python and torch. The ops are defined in Python, and call it
// directly: a second trip through torch's dispatcher would cost as much as the launch.
#include <Python.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include <bit>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "describe.h"
#include "launcher/launcher.h"

namespace {

using attention::Kernel;
using attention::Word;

// A kernel's parameter, or a field of one. Only a struct has fields.
struct Field {
  std::string text;
  PyObject* name;
  std::vector<Field> fields;
};

// Reads `Kernel::parameters`, up to the end of the current struct.
std::vector<Field> parse(std::string_view& text) {
  std::vector<Field> fields;
  while (!text.empty()) {
    const std::string name(text.substr(0, text.find_first_of(" {}")));
    const char mark = text[name.size()];
    text.remove_prefix(name.size() + 1);
    if (mark == '}') break;
    fields.push_back(
        {name, PyUnicode_InternFromString(name.c_str()), mark == '{' ? parse(text) : std::vector<Field>()});
  }
  return fields;
}

int64_t integer_attribute(PyObject* object, PyObject* name) {
  PyObject* attribute = PyObject_GetAttr(object, name);
  const int64_t value = attribute ? PyLong_AsLongLong(attribute) : 0;
  Py_XDECREF(attribute);
  return value;
}

// Takes a number, None, or an `Operand` of runtime/operand.py.
Word word_of(PyObject* value, bool is_float) {
  static PyObject *const slot = PyUnicode_InternFromString("slot"), *const offset =
                                                                        PyUnicode_InternFromString("offset");
  if (is_float) return {0, std::bit_cast<uint32_t>(float(PyFloat_AsDouble(value)))};
  if (value == Py_None) return {};
  if (PyLong_Check(value)) return {0, PyLong_AsLongLong(value)};
  const int64_t own_slot = integer_attribute(value, slot);
  return {own_slot, own_slot ? integer_attribute(value, offset) : 0};
}

void pack_fields(const Kernel& kernel, const std::vector<Field>& fields, PyObject* values, std::vector<Word>& words) {
  const auto fail = [&](const std::string& fault) { throw std::invalid_argument(kernel.name + fault); };
  // None stands for a struct of zeros.
  if (values == Py_None) {
    for (const Field& field : fields) {
      field.fields.empty() ? words.push_back({}) : pack_fields(kernel, field.fields, values, words);
    }
    return;
  }
  if (!PyDict_Check(values)) fail(" needs a dict for the struct that starts with " + fields[0].text);
  for (const Field& field : fields) {
    PyObject* value = PyDict_GetItem(values, field.name);
    if (!value) fail(" lacks the argument " + field.text);
    if (field.fields.empty()) {
      words.push_back(word_of(value, std::ssize(words) > kernel.integers));
      if (PyErr_Occurred()) fail(" got an unfit value for " + field.text);
    } else {
      pack_fields(kernel, field.fields, value, words);
    }
  }
  if (PyDict_Size(values) != std::ssize(fields)) fail(" got an unknown argument beside " + fields[0].text);
}

PyObject* find_kernel(PyObject*, PyObject* arguments) {
  const char* name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return nullptr;
  return PyLong_FromLong(attention::find_kernel(name));
}

PyObject* pack(PyObject*, PyObject* arguments) try {
  int index;
  PyObject* values;
  if (!PyArg_ParseTuple(arguments, "iO", &index, &values)) return nullptr;
  const Kernel& kernel = attention::kernel_at(index);
  static std::unordered_map<int, std::vector<Field>> parsed;
  std::vector<Field>& fields = parsed[index];
  if (std::string_view text = kernel.parameters; fields.empty()) fields = parse(text);

  std::vector<Word> words{{0, index}};
  const size_t count = 1 + kernel.integers + kernel.floats;
  words.reserve(count);
  if (!fields.empty()) pack_fields(kernel, fields, values, words);
  if (words.size() != count) throw std::logic_error(kernel.name + std::string(" does not name its fields in order"));
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), count * sizeof(Word));
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_TypeError, error.what());
  return nullptr;
}

// A launch blocks while the stream's queue is full, so other threads may run meanwhile.
struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

PyObject* run(PyObject*, PyObject* arguments) try {
  int device;
  PyObject *packed, *slots;
  if (!PyArg_ParseTuple(arguments, "SiO!", &packed, &device, &PyList_Type, &slots)) return nullptr;
  std::vector<int64_t> addresses(PyList_Size(slots));
  for (size_t i = 0; i < addresses.size(); ++i) addresses[i] = PyLong_AsLongLong(PyList_GetItem(slots, i));
  if (PyErr_Occurred()) return nullptr;
  const std::span words(reinterpret_cast<const Word*>(PyBytes_AsString(packed)), PyBytes_Size(packed) / sizeof(Word));
  {
    const WithoutGil released;
    const attention::KeptContext kept;
    const torch::stable::accelerator::DeviceGuard guard(device);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    attention::launch_all(words, addresses, device, static_cast<cudaStream_t>(stream));
  }
  return Py_BuildValue("");
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

PyMethodDef methods[] = {
    {"describe", attention::describe, METH_O, "((function, *arguments)) -> see describe.h"},
    {"find_kernel", find_kernel, METH_VARARGS, "(name) -> index, or -1"},
    {"pack", pack, METH_VARARGS, "(index, arguments by name) -> bytes, which may be joined to those of other launches"},
    {"run", run, METH_VARARGS, "(bytes, device, addresses by slot)"},
    {},
};

}  // namespace

// One more level of macros, so that the build's name is expanded before it is pasted.
#define PASTE(a, b) a##b
#define QUOTE(name) #name
#define DEFINE_MODULE(name)                                                                    \
  PyMODINIT_FUNC PASTE(PyInit_, name)() {                                                      \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, QUOTE(name), nullptr, 0, methods}; \
    return attention::prepare_describing() ? PyModule_Create(&definition) : nullptr;           \
  }

DEFINE_MODULE(TORCH_EXTENSION_NAME)
