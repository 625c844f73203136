#pragma once

#include <fmt/core.h>

#include <string>

namespace fuseline {

/// A duration with a fitting unit.
inline std::string duration_text(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.2f} us", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.2f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

}  // namespace fuseline
