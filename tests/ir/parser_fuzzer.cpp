// A libFuzzer target. Any text is either refused with an error for the user, or gives a graph whose
// own text parses, and prints as the same text again.

#include <fmt/core.h>

#include <cstdlib>
#include <optional>

#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"

namespace fuseline {
namespace {

std::optional<Graph> parse_or_refuse(std::string_view text) {
  try {
    return parse(text);
  } catch (const InvalidProgram&) {
  } catch (const Unsupported&) {
  }
  return std::nullopt;
}

void check_text(std::string_view text) {
  const std::optional<Graph> graph = parse_or_refuse(text);
  if (!graph) return;
  const std::string first = graph->str();
  const std::string second = parse(first).str();
  if (first == second) return;
  fmt::print(stderr, "This text:\n{}\nparses and prints as:\n{}\n", first, second);
  std::abort();
}

}  // namespace
}  // namespace fuseline

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t count) {
  fuseline::check_text({bytes, count});
  return 0;
}
