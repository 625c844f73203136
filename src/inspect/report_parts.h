#pragma once

// The parts of the page that `explain` writes. It has no script, and each part is HTML.

#include <string>
#include <string_view>
#include <vector>

#include "inspect/pass_history.h"
#include "inspect/precision_errors.h"

namespace fuseline::report {

/// `text` as the content of an element or a quoted attribute.
std::string escaped(std::string_view text);

/// The class that colours each schedule of a profile.
class Palette {
 public:
  explicit Palette(const Profile& profile);
  const std::string& operator()(const std::string& schedule) const { return classes_.at(schedule); }

 private:
  std::map<std::string, std::string> classes_;
};

/// The places of the profile's operators are among the nodes of `graph`. Kernel `N` has the id
/// `kN`.
std::string graph_section(const Graph& graph, const Profile& profile);
std::string profile_section(const Profile& profile);

std::string precision_section(const PrecisionErrors& errors);

/// There is a history for each compiled region of the program.
std::string passes_section(const std::vector<PassHistory>& histories);

std::string page(const std::string& title, const Graph& graph, const Profile& profile,
                 const std::vector<PassHistory>& histories,
                 const std::optional<PrecisionErrors>& errors);

}  // namespace fuseline::report
