#include "formats/result_names.h"

#include <fmt/core.h>

#include "formats/json.h"

namespace fuseline {
namespace {

using Names = std::map<std::string, std::string>;

std::string step_into(const std::string& path, const std::string& label) {
  return path.empty() ? label : path + "." + label;
}

/// The nulls of `tree` are the graph's outputs, in order.
void name_outputs(const Json& tree, const std::string& path, bool has_name, int& next,
                  Names& names) {
  if (tree.is_null()) {
    if (has_name) names[std::to_string(next)] = path;
    ++next;
  }
  if (!tree.contains("items")) return;
  const Json keys = tree.value("keys", Json());
  for (size_t index = 0; index < tree.at("items").size(); ++index) {
    const bool is_named = keys.is_array() && keys.at(index).is_string();
    const std::string label = is_named ? text_of(keys[index]) : std::to_string(index);
    name_outputs(tree["items"][index], step_into(path, label), has_name || is_named, next, names);
  }
}

/// A script has one output, whose named tuples the `recipe` has.
void name_fields(const Json& recipe, const std::string& place, const std::string& path,
                 Names& names) {
  if (recipe.is_null() || recipe.at(0) != "TupleType") return;
  const Json& fields = recipe.at(2);
  for (size_t index = 0; index < recipe.at(3).size(); ++index) {
    const std::string number = std::to_string(index);
    const std::string name =
        step_into(path, index < fields.size() ? text_of(fields[index]) : number);
    if (index < fields.size()) names[step_into(place, number)] = name;
    name_fields(recipe[3][index], step_into(place, number), name, names);
  }
}

}  // namespace

Names result_names(const std::string& calling) {
  Names names;
  const Json description = calling.empty() ? Json::object() : parse_json(calling);
  int next = 0;
  name_outputs(description.value("result", Json::object()), "", false, next, names);
  name_fields(description.value("recipe", Json()), "0", "", names);
  if (description.contains("name")) names["0"] = text_of(description["name"]);
  return names;
}

}  // namespace fuseline
