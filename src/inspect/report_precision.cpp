// The report's table of what a precision costs.

#include <fmt/core.h>

#include "inspect/report_parts.h"

namespace fuseline::report {

std::string precision_section(const PrecisionErrors& errors) {
  double largest = errors.error;
  for (const PrecisionErrors::Layer& layer : errors.layers)
    largest = std::max(largest, layer.error);

  std::string rows;
  for (const auto& [source, error] : errors.layers) {
    rows += fmt::format(R"(<tr class=c0><td class=what>{} <i>{}</i><td class=bar>)"
                        R"(<b style="width:{:.1f}%"></b><td>{:.4f})"
                        "\n",
                        escaped(source.location()), escaped(source.kind),
                        error < largest ? 100 * error / largest : 100.0 * (error > 0), error);
  }
  return fmt::format(
      "<h2 id=precision>Precision</h2>\n<p>On this call, the results have an error of "
      "<b>{:.4f}</b>: "
      "their distance from those at full precision, over the length of those. Each layer's error "
      "includes what it was given, so a layer after which it jumps is one to keep in float32.</p>\n"
      "<table><tr><th class=what>Layer<th class=bar><th>Error\n{}</table>\n",
      errors.error, rows);
}

}  // namespace fuseline::report
