#pragma once

#include <map>
#include <string>

namespace fuseline {

/// `BuildOptions::output_names` for a model's `calling`, which may be empty.
std::map<std::string, std::string> result_names(const std::string& calling);

}  // namespace fuseline
