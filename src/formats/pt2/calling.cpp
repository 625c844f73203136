#include "formats/pt2/calling.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::pt2 {
namespace {

/// Paths repeat their containers' keys, so long ones would multiply the memory.
constexpr size_t kMostPathBytes = 1024;

/// Turns PyTorch's description of a tree, which names Python's classes, into one that needs none.
class TreeReader {
 public:
  TreeReader(const Json& graph_module, const Json::array_t& leaves)
      : module_(graph_module), leaves_(leaves) {}

  Json read(const Json& serialised) {
    const Json versioned = parse_json(text_of(serialised));
    require<Unsupported>(integer_of(versioned.at(0)) == 1,
                         "version {} of the description of its arguments is unknown",
                         versioned.at(0).dump());
    Json tree = convert(versioned.at(1));
    require(next_ == leaves_.size(), "its signature and its graph do not match");
    return tree;
  }

 private:
  Json convert(const Json& spec) {
    if (spec.at("type").is_null()) {
      require(next_ < leaves_.size(), "its signature and its graph do not match");
      return leaves_[next_++];
    }
    const std::string& type = text_of(spec.at("type"));
    Json::array_t items =
        mapped(items_of(spec.at("children_spec")), [&](const Json& item) { return convert(item); });
    Json keys = keys_of(type, spec.at("context"), items.size());
    const bool has_keys = keys.is_array() && keys.size() == items.size() &&
                          all_of(keys, [](const Json& key) { return key.is_primitive(); });

    std::string_view kind = type.ends_with("list") || type.ends_with("deque") ? "list" : "tuple";
    if (has_keys) kind = type.ends_with("dict") || type.ends_with("Dict") ? "dict" : "record";
    if (has_keys && type == "collections.namedtuple") kind = "namedtuple";
    Json tree{{"kind", kind}, {"keys", has_keys ? std::move(keys) : Json()}};
    tree["items"] = std::move(items);
    return tree;
  }

  Json keys_of(const std::string& type, const Json& context, size_t count) const {
    if (type == "collections.defaultdict") return context.at("dict_context");
    if (!context.is_string()) return nullptr;
    if (type == "collections.namedtuple") {
      const Json& fields =
          module_.at("treespec_namedtuple_fields").at(text_of(context)).at("field_names");
      const auto is_short = [](const Json& name) { return text_of(name).size() <= kMostPathBytes; };
      require(fields.size() == count && all_of(fields, is_short), "a named tuple is damaged");
      return fields;
    }
    // A registered class may write any text here.
    if (!text_of(context).starts_with('[') || !Json::accept(text_of(context))) return nullptr;
    Json keys = parse_json(text_of(context));
    // A dataclass lists its fields, and then those that are None.
    return keys.size() == 2 && keys[0].is_array() ? keys[0] : keys;
  }

  const Json& module_;
  const Json::array_t& leaves_;
  size_t next_ = 0;
};

std::string key_text(const Json& key) { return key.is_string() ? text_of(key) : key.dump(); }

void collect_paths(const Json& tree, const std::string& path, std::vector<std::string>& paths) {
  require(path.size() <= kMostPathBytes, "the name of an input has more than {} bytes",
          kMostPathBytes);
  if (!tree.contains("items")) return paths.push_back(path);
  const Json& keys = tree.at("keys");
  for (size_t index = 0; index < tree.at("items").size(); ++index) {
    const std::string key = keys.is_null() ? std::to_string(index) : key_text(keys[index]);
    collect_paths(tree.at("items")[index], path + kKeySeparator + key, paths);
  }
}

}  // namespace

Calling::Calling(const Json& graph_module, const Json::array_t& input_leaves,
                 const Json::array_t& result_leaves) {
  const Json& signature = graph_module.at("module_call_graph").at(0).at("signature");
  const Json call = TreeReader(graph_module, input_leaves).read(signature.at("in_spec"));
  require(call.at("items").size() == 2, "its signature is damaged");
  const Json& positional = call.at("items")[0].at("items");
  const Json& keywords = call.at("items")[1];

  const Json given_names = signature.value("forward_arg_names", Json());
  Json::array_t names;
  for (size_t index = 0; index < positional.size(); ++index) {
    names.emplace_back(index < given_names.size() ? text_of(given_names.at(index))
                                                  : fmt::format("input{}", index));
  }
  for (const Json& key : items_of(keywords.at("keys"))) names.emplace_back(text_of(key));
  Json::array_t arguments = items_of(positional);
  append(arguments, items_of(keywords.at("items")));

  for (size_t index = 0; index < names.size(); ++index)
    collect_paths(arguments[index], text_of(names[index]), input_paths_);
  description_["names"] = std::move(names);
  description_["arguments"] = std::move(arguments);
  description_["result"] = TreeReader(graph_module, result_leaves).read(signature.at("out_spec"));
}

}  // namespace fuseline::pt2
