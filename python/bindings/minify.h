#pragma once

#include "bindings.h"
#include "fuseline/minify/minify.h"
#include "minify/host.h"

namespace fuseline::python {

/// Text as a Python string, even if it quotes bytes that are not UTF-8.
nb::object decoded(std::string_view text);

/// Returns the best case, the number of queries, the failure, and whether the test was flaky.
nb::tuple reduce_for_python(const minify::Case& original, nb::handle test,
                            minify::Settings settings, nb::handle improved);

void bind_foreign_minify(nb::module_& module);

}  // namespace fuseline::python
