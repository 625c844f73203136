#pragma once

#include <string>

#include "fuseline/minify/case.h"

namespace fuseline::minify {

/// Where a case lies in a folder.
struct CaseFiles {
  explicit CaseFiles(const std::string& folder);

  /// Makes the folder if need be. A failure while writing leaves the case that was there.
  void save(const Case& example) const;

  std::string folder;
  std::string graph;
  std::string inputs;
  std::string script;
};

/// The arguments for `graph` that `CaseFiles::save` wrote to `path`.
std::vector<Datum> load_inputs(const std::string& path, const Graph& graph);

}  // namespace fuseline::minify
