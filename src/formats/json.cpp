#include "formats/json.h"

#include "fuseline/ir/graph.h"
#include "fuseline/support/error.h"

namespace fuseline {
namespace {

/// A value takes up to about 100 bytes of memory, and as few as 2 of text.
constexpr int64_t kMostValues = 8'000'000;

/// The parser's own callback could count too, but makes it quadratic in the length of an array.
void check_limits(std::string_view text) {
  int64_t depth = 0;
  int64_t values = 0;
  bool is_quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\\') ++at;
    if (c == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    const bool opens = c == '[' || c == '{';
    depth += opens - (c == ']' || c == '}');
    values += opens || c == ',';
    if (depth > kMaxNesting) fail("its JSON is nested too deep: more than {} levels", kMaxNesting);
    if (values > kMostValues) fail("its JSON has more than {} values", kMostValues);
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  check_limits(text);
  return Json::parse(text);
}

int64_t integer_of(const Json& value) {
  require(value.is_number_integer() &&
              !(value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX),
          "it has {} where a 64-bit integer belongs",
          value.is_number() ? value.dump() : fmt::format("a JSON {}", value.type_name()));
  return value.get<int64_t>();
}

std::string cause_of(const Json::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(text.find("] ") + 2, 200));
}

}  // namespace fuseline
