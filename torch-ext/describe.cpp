#include "describe.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace attention {
namespace {

// What we use of DLPack 1's C exchange interface. torch offers it, but keeps its header from stable-ABI builds.
struct DlTensor {
  char* data;
  int32_t device_type, device_id, dims;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DlExchange {
  uint32_t major, minor;
  const DlExchange* older;
  void* unused[3];
  int (*view)(PyObject*, DlTensor*);
};

constexpr int kAlignment = 16;

PyObject *tensor_type, *parameter_type, *is_neg, *requires_grad;
const DlExchange* exchange;

// Consumes the reference.
bool is_true(PyObject* value) {
  Py_XDECREF(value);
  return value == Py_True;
}

class Description {
 public:
  // Returns false for what cannot be part of a key.
  bool add(PyObject* value) {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    if (value == Py_None) return put(kNone);
    if (type == tensor_type || type == parameter_type) return add_tensor(value);
    if (PyBool_Check(value)) return put(value == Py_True ? kTrue : kFalse);
    if (PyFloat_CheckExact(value)) return put(kFloat) && put(PyFloat_AsDouble(value));
    if (PyLong_CheckExact(value)) return put(kInteger) && put(PyLong_AsLongLong(value)) && !PyErr_Occurred();
    if (PyUnicode_CheckExact(value)) return add_string(value);
    return PyTuple_Check(value) && put(kTuple) && add_items(value, 0);
  }

  bool add_items(PyObject* tuple, Py_ssize_t first) {
    const Py_ssize_t size = PyTuple_Size(tuple);
    bool fits = put(size);
    for (Py_ssize_t i = first; fits && i < size; ++i) fits = add(PyTuple_GetItem(tuple, i));
    return fits;
  }

  template <typename Value>
  bool put(Value value) {
    if (length + sizeof(Value) > key.size()) return false;
    std::memcpy(key.data() + length, &value, sizeof(Value));
    length += sizeof(Value);
    return true;
  }

  PyObject* to_python() const {
    PyObject *own_tensors = PyList_New(count), *own_addresses = PyList_New(count);
    for (size_t i = 0; own_tensors && own_addresses && i < count; ++i) {
      PyObject* tensor = i ? tensors[i] : Py_None;
      Py_INCREF(tensor);
      PyList_SetItem(own_tensors, i, tensor);
      PyList_SetItem(own_addresses, i, PyLong_FromVoidPtr(i ? addresses[i] : nullptr));
    }
    PyObject* own_key = PyBytes_FromStringAndSize(key.data(), length);
    return Py_BuildValue("NNNO", own_key, own_tensors, own_addresses, any_requires_grad ? Py_True : Py_False);
  }

 private:
  enum Kind : char { kNone, kFalse, kTrue, kInteger, kFloat, kString, kTuple, kTensor, kRepeated };

  bool add_string(PyObject* text) {
    const Py_ssize_t size = PyUnicode_GetLength(text);
    bool fits = put(kString) && put(size);
    for (Py_ssize_t i = 0; fits && i < size; ++i) fits = put(PyUnicode_ReadChar(text, i));
    return fits;
  }

  bool add_tensor(PyObject* tensor) {
    const size_t slot = std::find(&tensors[1], tensors.data() + count, tensor) - tensors.data();
    if (slot < count) return put(kRepeated) && put(slot);
    DlTensor view;
    // Empty tensors have no address, and neither have the zeros that autograd makes without memory.
    if (count == tensors.size() || exchange->view(tensor, &view) != 0 || !view.data) return false;
    if (is_true(PyObject_CallMethodObjArgs(tensor, is_neg, nullptr))) return false;
    any_requires_grad |= is_true(PyObject_GetAttr(tensor, requires_grad));
    tensors[count] = tensor;
    const bool aligned = std::bit_cast<uintptr_t>(addresses[count++] = view.data + view.byte_offset) % kAlignment == 0;
    bool fits = put(kTensor) && put(aligned) && put(std::array{view.device_type, view.device_id, view.dims});
    for (int i = 0; fits && i < view.dims; ++i) fits = put(view.shape[i]) && put(view.strides[i]);
    return fits && put(view.dtype) && !PyErr_Occurred();
  }

  std::array<char, 4096> key;
  std::array<PyObject*, 32> tensors;
  std::array<char*, 32> addresses;
  size_t length = 0, count = 1;
  bool any_requires_grad = false;
};

PyObject* attribute_of(const char* module_name, const char* name) {
  PyObject* module = PyImport_ImportModule(module_name);
  PyObject* attribute = module ? PyObject_GetAttrString(module, name) : nullptr;
  Py_XDECREF(module);
  return attribute;
}

}  // namespace

bool prepare_describing() {
  if (!(tensor_type = attribute_of("torch", "Tensor")) || !(parameter_type = attribute_of("torch.nn", "Parameter"))) {
    return false;
  }
  is_neg = PyUnicode_InternFromString("is_neg"), requires_grad = PyUnicode_InternFromString("requires_grad");
  PyObject* capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__");
  exchange = capsule ? static_cast<DlExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api")) : nullptr;
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (exchange && exchange->view) return true;
  PyErr_SetString(PyExc_ImportError, "this torch lacks version 1 of DLPack's C exchange interface");
  return false;
}

PyObject* describe(PyObject*, PyObject* call) {
  PyObject* function = PyTuple_GetItem(call, 0);
  if (!function) return nullptr;
  Description description;
  const char* check = std::getenv("ATTENTION_CHECK");
  description.put(function);
  description.put(check && std::strcmp(check, "1") == 0);
  if (description.add_items(call, 1)) return description.to_python();
  PyErr_Clear();
  return Py_BuildValue("");
}

}  // namespace attention
