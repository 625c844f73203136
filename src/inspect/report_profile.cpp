// The report's profile: the call as a strip of kernels, and tables with a bar on each row.

#include <fmt/core.h>

#include <numeric>

#include "inspect/report_parts.h"
#include "support/units.h"

namespace fuseline::report {
namespace {

/// Faster kernels than these are folded away.
constexpr size_t kShownKernels = 12;

double percent(double part, double whole) { return whole > 0 ? 100 * part / whole : 0; }

class ProfileView {
 public:
  explicit ProfileView(const Profile& profile)
      : kernels_(profile.kernels),
        schedules_(profile.by_schedule()),
        palette_(profile),
        total_(profile.seconds()) {}

  std::string strip() const {
    std::string html = "<div class=strip>";
    for (size_t index = 0; index < kernels_.size(); ++index) {
      const KernelProfile& kernel = kernels_[index];
      html +=
          fmt::format(R"(<a href=#k{0} class={1} style="flex:{2:.4f}" title="{0}: {3}, {4}"></a>)",
                      index, palette_(kernel.schedule), percent(kernel.seconds, total_),
                      escaped(kernel.operators_text()), duration_text(kernel.seconds));
    }
    return html + "</div>\n";
  }

  std::string schedule_table() const {
    std::string rows;
    for (const KernelProfile& sum : schedules_) {
      const auto count = std::ranges::count(kernels_, sum.schedule, &KernelProfile::schedule);
      rows += row(std::to_string(count), escaped(sum.schedule), sum, total_);
    }
    return table("Count", "Schedule", rows);
  }

  std::string kernel_tables() const {
    std::vector<size_t> order(kernels_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](size_t index) { return kernels_[index].seconds; });

    std::string shown;
    std::string folded;
    for (size_t rank = 0; rank < order.size(); ++rank) {
      const KernelProfile& kernel = kernels_[order[rank]];
      (rank < kShownKernels ? shown : folded) += row(
          fmt::format("<a href=#k{0}>{0}</a>", order[rank]),
          fmt::format("{} <i>{}</i>", escaped(kernel.operators_text()), escaped(kernel.location())),
          kernel, kernels_[order[0]].seconds);
    }
    const std::string html = table("Kernel", "Operators, slowest first", shown);
    if (folded.empty()) return html;
    return html + fmt::format("<details class=more><summary>{} more</summary>{}</details>\n",
                              order.size() - kShownKernels, table("Kernel", "Operators", folded));
  }

 private:
  static std::string table(std::string_view first, std::string_view second,
                           const std::string& rows) {
    return fmt::format(
        "<table><tr><th class=number>{}<th class=what>{}<th class=bar><th>Time<th>Share"
        "<th>GFLOP/s<th>GB/s\n{}</table>\n",
        first, second, rows);
  }

  /// A bar of `longest` seconds fills its cell.
  std::string row(const std::string& number, const std::string& what, const KernelProfile& kernel,
                  double longest) const {
    const auto rate = [](double value) { return value > 0 ? fmt::format("{:.1f}", value) : "–"; };
    return fmt::format(
        R"(<tr class={}><td class=number>{}<td class=what>{}<td class=bar><b style="width:{:.1f}%"></b>)"
        "<td>{}<td>{:.1f}%<td>{}<td>{}\n",
        palette_(kernel.schedule), number, what, percent(kernel.seconds, longest),
        duration_text(kernel.seconds), percent(kernel.seconds, total_), rate(kernel.gflops()),
        rate(kernel.gigabytes_per_second()));
  }

  const std::vector<KernelProfile>& kernels_;
  std::vector<KernelProfile> schedules_;
  Palette palette_;
  double total_;
};

}  // namespace

std::string profile_section(const Profile& profile) {
  const std::string heading = "<h2 id=profile>Profile</h2>\n";
  if (profile.kernels.empty()) return heading + "<p>This call runs no kernel.</p>\n";
  const ProfileView view(profile);
  return heading +
         "<p>One call from left to right, with each kernel as wide as its median time.</p>\n" +
         view.strip() + view.schedule_table() + view.kernel_tables();
}

}  // namespace fuseline::report
