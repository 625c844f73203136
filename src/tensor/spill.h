#pragma once

#include <cstddef>

namespace fuseline {

/// Writes `bytes` from `source` to a file without a name, and maps that over the pages at `place`.
/// They then take no memory until they are read, and a write changes only this process's copy.
/// Returns false, and leaves the pages alone, if there is no room for such a file.
bool spill_to_file(const char* source, char* place, size_t bytes);

}  // namespace fuseline
