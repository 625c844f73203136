// The report's list of passes, each of which opens to the lines that it changed.

#include <fmt/core.h>

#include "inspect/report_parts.h"
#include "support/units.h"

namespace fuseline::report {
namespace {

/// Bounds the size of the page. `fuseline opt` prints all.
constexpr int kShownLines = 2000;

std::string listing(std::string_view lines) {
  std::string html = "<pre>";
  for (int shown = 0; shown < kShownLines && !lines.empty(); ++shown) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(line.size() + 1, lines.size()));
    html += line.starts_with(' ')
                ? escaped(line) + "\n"
                : fmt::format("<{0}>{1}</{0}>", line[0] == '+' ? "ins" : "del", escaped(line));
  }
  if (!lines.empty())
    html += fmt::format("<i>and {} more lines</i>", std::ranges::count(lines, '\n'));
  return html + "</pre>";
}

std::string effect(const PassRecord& pass) {
  if (pass.lines.empty()) return "<i>no change</i>";
  if (!pass.nodes) return fmt::format("<i>{} lines</i>", std::ranges::count(pass.lines, '\n'));
  if (pass.kinds.empty()) return "<i>types or operands</i>";

  std::vector<std::pair<std::string, int>> kinds(pass.kinds.begin(), pass.kinds.end());
  std::ranges::sort(kinds, {},
                    [](const auto& kind) { return std::pair(-std::abs(kind.second), kind.first); });
  std::string html;
  for (const auto& [kind, count] : kinds) {
    html +=
        pass.lines.starts_with(' ')
            ? fmt::format("<i>{} {}</i> ", count, escaped(kind))
            : fmt::format("<{0}>{1:+} {2}</{0}> ", count > 0 ? "ins" : "del", count, escaped(kind));
  }
  return html;
}

std::string list(const PassHistory& history) {
  std::string html = "<div class=passes>\n";
  for (const PassRecord& pass : history.passes) {
    const std::string line = fmt::format(
        "<b>{}</b><span class=effect>{}</span><span>{}</span><span>{}</span>", escaped(pass.name),
        effect(pass), pass.nodes ? fmt::format("{} nodes", *pass.nodes) : "",
        pass.seconds > 0 ? duration_text(pass.seconds) : "");
    html += pass.lines.empty() ? "<div>" + line + "</div>\n"
                               : fmt::format("<details><summary>{}</summary>{}</details>\n", line,
                                             listing(pass.lines));
  }
  return html + "</div>\n";
}

}  // namespace

std::string passes_section(const std::vector<PassHistory>& histories) {
  std::string html =
      "<h2 id=passes>Passes</h2>\n<p>In the order that they ran. Those after "
      "<code>decompose</code> "
      "work on primitives, and from <code>fuse</code> on come the stages of the back end. Open one "
      "to see its lines.</p>\n";
  if (histories.size() == 1) return html + list(histories[0]);
  for (size_t index = 0; index < histories.size(); ++index) {
    html += fmt::format("<details class=more><summary>Region {} of {}</summary>{}</details>\n",
                        index + 1, histories.size(), list(histories[index]));
  }
  return html;
}

}  // namespace fuseline::report
