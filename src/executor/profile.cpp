#include "fuseline/executor/profile.h"

#include <fmt/core.h>

#include <map>

#include "fuseline/ir/graph.h"
#include "fuseline/support/ranges.h"
#include "support/units.h"

namespace fuseline {
namespace {

double billions_per_second(int64_t count, double seconds) {
  return seconds > 0 ? static_cast<double>(count) / seconds / 1e9 : 0;
}

std::string figures(const KernelProfile& kernel, double total) {
  const auto rate = [](double value) { return value > 0 ? fmt::format("{:.1f}", value) : "-"; };
  return fmt::format("{:>10} {:5.1f}% {:>8} {:>7}  {:14}", duration_text(kernel.seconds),
                     total > 0 ? 100 * kernel.seconds / total : 0, rate(kernel.gflops()),
                     rate(kernel.gigabytes_per_second()), kernel.schedule);
}

}  // namespace

SourceOperator SourceOperator::of(const Node& node, int place) {
  const auto& [mark, scope, line] = node.source;
  return {node.kind, node.outputs().empty() ? "" : node.output()->name, scope,
          mark.empty() && line > 0 ? fmt::format("line {}", line) : mark, place};
}

std::string SourceOperator::location() const {
  return scope.empty() ? source.substr(source.rfind('/') + 1) : scope;
}

double KernelProfile::gflops() const { return billions_per_second(operations, seconds); }
double KernelProfile::gigabytes_per_second() const { return billions_per_second(bytes, seconds); }

std::string KernelProfile::operators_text() const {
  std::vector<std::string> kinds;
  std::map<std::string, int> counts;
  for (const SourceOperator& op : operators) {
    if (counts[op.kind]++ == 0) kinds.push_back(op.kind);
  }
  return join(kinds, [&](const std::string& kind) {
    constexpr std::string_view kUsual = "aten::";
    const std::string name = kind.substr(kind.starts_with(kUsual) ? kUsual.size() : 0);
    return counts[kind] > 1 ? fmt::format("{} x{}", name, counts[kind]) : name;
  });
}

std::string KernelProfile::location() const {
  for (const SourceOperator& op : operators) {
    if (std::string text = op.location(); !text.empty()) return text;
  }
  return "";
}

double Profile::seconds() const {
  double total = 0;
  for (const KernelProfile& kernel : kernels) total += kernel.seconds;
  return total;
}

std::vector<KernelProfile> Profile::by_schedule() const {
  std::vector<KernelProfile> sums;
  for (const KernelProfile& kernel : kernels) {
    auto sum = std::ranges::find(sums, kernel.schedule, &KernelProfile::schedule);
    if (sum == sums.end()) sum = sums.insert(sum, {kernel.schedule});
    sum->seconds += kernel.seconds;
    sum->operations += kernel.operations;
    sum->bytes += kernel.bytes;
  }
  std::ranges::sort(sums, std::greater(), &KernelProfile::seconds);
  return sums;
}

std::string Profile::str() const {
  const double total = seconds();
  std::string text = fmt::format("{:>6} {:>10} {:>6} {:>8} {:>7}  {:14}  operators\n", "kernel",
                                 "time", "share", "GFLOP/s", "GB/s", "schedule");
  for (size_t index = 0; index < kernels.size(); ++index) {
    const KernelProfile& kernel = kernels[index];
    const std::string place = kernel.location();
    text += fmt::format("{:6} {}  {}{}\n", index, figures(kernel, total), kernel.operators_text(),
                        place.empty() ? "" : "  (" + place + ")");
  }
  text += '\n';
  for (const KernelProfile& sum : by_schedule()) {
    const auto count = std::ranges::count(kernels, sum.schedule, &KernelProfile::schedule);
    text += fmt::format("{:>6} {}  {} in all\n", "", figures(sum, total), count);
  }
  return text + fmt::format("{:>6} {:>10}\n", "total", duration_text(total));
}

}  // namespace fuseline
