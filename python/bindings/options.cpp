#include "options.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace fuseline::python {

Options import_options(nanobind::handle options) {
  using nanobind::cast;
  const auto precision = cast<std::optional<std::string>>(options.attr("precision"));
  return {.threads = cast<std::optional<int>>(options.attr("threads")),
          .exact = cast<bool>(options.attr("exact")),
          .precision = precision ? precision_named(*precision) : Precision::kFull,
          .keep_float32 = cast<std::vector<std::string>>(options.attr("keep_float32"))};
}

}  // namespace fuseline::python
