#pragma once

#include <string>
#include <vector>

namespace fuseline::codegen {

/// A static library, with an index, of the object files at `paths`.
std::string make_archive(const std::vector<std::string>& paths);

}  // namespace fuseline::codegen
