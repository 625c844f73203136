#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace fuseline {

/// Whether `FUSELINE_LOG` asks for the reason behind each compilation.
inline bool is_logging() {
  const char* setting = std::getenv("FUSELINE_LOG");
  return setting && *setting != '\0' && std::string_view(setting) != "0";
}

/// Writes a line to the standard error stream, if logging is on.
inline void log_line(std::string_view text) {
  if (is_logging()) fmt::print(stderr, "fuseline: {}\n", text);
}

}  // namespace fuseline
