#pragma once

#include <nanobind/nanobind.h>

namespace fuseline::python {

/// Makes the next call of `function`, which is written in C, go to `replacement`.
///
/// That call must come before any other Python code runs, as it does after a profile function has
/// been told of it. The GIL is then held throughout, so no other code can meet the replacement.
void redirect_next_call(PyCFunctionObject* function, PyObject* replacement);

}  // namespace fuseline::python
