#include "fuseline/inspect/report.h"

#include <fmt/core.h>

#include "fuseline/support/ranges.h"
#include "inspect/report_parts.h"
#include "inspect/report_style.h"
#include "support/units.h"

namespace fuseline {
namespace report {
namespace {

/// As in `1.50 M`, for a unit to follow.
std::string with_prefix(int64_t count) {
  auto value = static_cast<double>(count);
  if (value < 1000) return fmt::format("{} ", count);
  const char* prefix = "kMGTPE";
  for (; (value /= 1000) >= 1000; ++prefix) {
  }
  return fmt::format("{:.3g} {}", value, *prefix);
}

std::string summary(const Graph& graph, const Profile& profile) {
  KernelProfile all{.seconds = profile.seconds()};
  int64_t foreign = 0;
  for (const KernelProfile& kernel : profile.kernels) {
    all.operations += kernel.operations;
    all.bytes += kernel.bytes;
    foreign += kernel.schedule == kForeignSchedule;
  }
  const auto operators = std::ranges::count_if(
      graph.nodes(), [](const Node* node) { return node->kind != kConstant; });

  const auto tile = [](const auto& figure, std::string_view caption) {
    return fmt::format("<div><b>{}</b>{}</div>", figure, caption);
  };
  return "<div class=tiles>" + tile(duration_text(all.seconds), "a call") +
         tile(operators, "operators") + tile(std::ssize(profile.kernels) - foreign, "kernels") +
         (foreign > 0 ? tile(foreign, "calls to PyTorch") : "") +
         tile(with_prefix(all.operations) + "FLOP", "of arithmetic in kernels") +
         tile(with_prefix(all.bytes) + "B", "read and written by kernels") + "</div>\n";
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const bool is_special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    is_special ? result += fmt::format("&#{};", static_cast<int>(c)) : result += c;
  }
  return result;
}

Palette::Palette(const Profile& profile) {
  int next = 0;
  for (const KernelProfile& sum : profile.by_schedule()) {
    classes_[sum.schedule] =
        sum.schedule == kForeignSchedule ? "foreign" : fmt::format("c{}", next++ % kColours);
  }
}

std::string page(const std::string& title, const Graph& graph, const Profile& profile,
                 const std::vector<PassHistory>& histories,
                 const std::optional<PrecisionErrors>& errors) {
  return fmt::format(R"(<!DOCTYPE html>
<html lang=en>
<meta charset=utf-8>
<meta name=viewport content="width=device-width, initial-scale=1">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<title>{0}</title>
<style>{1}</style>
<nav><h1>{0}</h1><a href=#profile>Profile</a><a href=#graph>Graph</a><a href=#passes>Passes</a></nav>
<main>
{2}{3}{4}{5}</main>
</html>
)",
                     title.empty() ? "Fuseline" : "Fuseline · " + escaped(title), kStyle,
                     summary(graph, profile),
                     profile_section(profile) + (errors ? precision_section(*errors) : ""),
                     graph_section(graph, profile), passes_section(histories));
}

}  // namespace report

std::string explain(const Program& program, const std::vector<Datum>& arguments,
                    const std::string& title, double seconds) {
  const Profile profile = program.profile(arguments, seconds);
  std::vector<PassReplay> replays = profile.regions;
  if (replays.empty()) {
    replays.emplace_back(
        [&](const passes::Watcher& watcher) { program.replay_passes(arguments, watcher); });
  }
  std::optional<PrecisionErrors> errors;
  if (program.options().precision != Precision::kFull) errors.emplace(program, arguments);
  const auto histories =
      mapped(replays, [](const PassReplay& replay) { return PassHistory(replay); });
  return report::page(title, *profile.graph, profile, histories, errors);
}

}  // namespace fuseline
