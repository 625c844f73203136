#pragma once

#include <optional>
#include <string>

#include "formats/zip_archive.h"

namespace fuseline {

/// The one folder of an archive from `torch.jit.save`, or nothing if it is another archive.
std::optional<std::string> find_script_root(const ZipArchive& zip);

/// Reads such an archive, as the graph of its module's `forward`.
Model read_script(ZipArchive& zip, const std::string& root, const ForeignSchemas& foreign);

}  // namespace fuseline
