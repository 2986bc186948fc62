// Reads a call's arguments into a cache key. Python takes several times as long for that, on every call.
#pragma once

#include <Python.h>

namespace attention {

// Looks up what `describe` needs of torch. Returns false, with a Python error set, if that fails.
bool prepare_describing();

// Takes a tuple of a function that outlives the key, and then its arguments. Returns a tuple of
//   - bytes that are equal only for the same function, layouts, options and ATTENTION_CHECK, and for tensors that
//     repeat in the same places;
//   - a list of None and then each distinct tensor, and a list of their addresses;
//   - whether any tensor requires gradients.
// Returns None unless each argument is a tensor whose memory is its value, None, a bool, int, float or str, or a tuple
// of such.
PyObject* describe(PyObject*, PyObject* call);

}  // namespace attention
