#pragma once

// Files that are taken for a program, but are not one that Fuseline reads. Each function throws
// `Unsupported`, saying what the file is and how to convert it, if it knows the kind.

#include <string>
#include <string_view>
#include <vector>

namespace fuseline {

/// Throws if the first bytes show a known kind of file that holds no program.
void refuse_other_file(std::string_view bytes);

/// Throws if the names in a zip archive show a known kind that holds no program.
void refuse_other_archive(const std::vector<std::string>& names);

/// Says that a `.pt2` is from before its weights were stored without pickle.
[[noreturn]] void refuse_pickled_export();

}  // namespace fuseline
