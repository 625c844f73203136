#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace fuseline {

using Json = nlohmann::json;

/// Refuses text past the limits on nesting and on the number of values, before it builds any.
/// Like the accessors of the result, it throws `Json::exception` where the form is wrong.
Json parse_json(std::string_view text);

/// Unlike `get`, these neither round a number nor copy.
int64_t integer_of(const Json& value);
inline const std::string& text_of(const Json& value) { return value.get_ref<const std::string&>(); }
inline const Json::array_t& items_of(const Json& value) {
  return value.get_ref<const Json::array_t&>();
}

/// What went wrong, without the library's number for it or much of the text.
std::string cause_of(const Json::exception& error);

}  // namespace fuseline
