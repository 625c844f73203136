#pragma once

#include <nanobind/nanobind.h>

#include "fuseline/executor/program.h"

namespace fuseline::python {

/// What a `fuseline._program.options.Options` says to the compiler.
Options import_options(nanobind::handle options);

}  // namespace fuseline::python
