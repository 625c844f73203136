#include "redirect.h"

namespace fuseline::python {
namespace {

// The GIL guards these.
vectorcallfunc original = nullptr;
PyObject* target = nullptr;

PyObject* call_target(PyObject* function, PyObject* const* args, size_t count, PyObject* names) {
  reinterpret_cast<PyCFunctionObject*>(function)->vectorcall = original;
  return PyObject_Vectorcall(target, args, count, names);
}

}  // namespace

void redirect_next_call(PyCFunctionObject* function, PyObject* replacement) {
  if (function->vectorcall != call_target) original = function->vectorcall;
  function->vectorcall = call_target;
  target = replacement;
}

}  // namespace fuseline::python
