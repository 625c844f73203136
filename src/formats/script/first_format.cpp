// `model.json` is a protocol buffer that has been written as JSON. So its 64-bit integers are
// strings, and a field that has its default value may be left out.

#include <charconv>

#include "formats/json.h"
#include "formats/script/archive.h"
#include "fuseline/support/ranges.h"

namespace fuseline::script {
namespace {

constexpr size_t kMostModelJsonBytes = 256 << 20;

constexpr std::pair<std::string_view, std::string_view> kCaffeDTypes[] = {
    {"FLOAT", "Float"}, {"DOUBLE", "Double"}, {"FLOAT16", "Half"},
    {"UINT8", "Byte"},  {"INT8", "Char"},     {"INT16", "Short"},
    {"INT32", "Int"},   {"INT64", "Long"},    {"BOOL", "Bool"}};

int64_t quoted_integer(const Json& value) {
  const std::string& text = text_of(value);
  int64_t number = 0;
  require(std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc(),
          "model.json has text where a number belongs");
  return number;
}

const Json::array_t& repeated(const Json& message, const char* field) {
  static const Json::array_t none;
  return message.contains(field) ? items_of(message.at(field)) : none;
}

Pickled* add_listed_tensor(const Json& tensor, const std::string& root, Unpickler& pickles) {
  const auto* known = std::ranges::find_if(kCaffeDTypes, [&](const auto& names) {
    return names.first == text_of(tensor.at("dataType"));
  });
  const bool is_plain = known != std::end(kCaffeDTypes) && !tensor.value("isQuantized", false);
  return &pickles.add_tensor(is_plain ? known->second : "unknown_dtype",
                             root + text_of(tensor.at("data").at("key")),
                             mapped(repeated(tensor, "dims"), quoted_integer),
                             mapped(repeated(tensor, "strides"), quoted_integer),
                             quoted_integer(tensor.value("offset", Json("0"))));
}

/// Makes the object that the later format would have pickled.
Pickled* add_listed_module(const Json& module, const Pickled& attributes, Archive& archive) {
  Pickled& state = archive.pickles.add({.kind = Pickled::Kind::kDict});
  const auto set = [&](const Json& named, Pickled* value) {
    state.items.push_back(&archive.pickles.add({.datum = text_of(named.at("name"))}));
    state.items.push_back(value);
  };
  for (const Json& parameter : repeated(module, "parameters")) {
    const auto number = static_cast<uint64_t>(quoted_integer(parameter.at("tensorId")));
    require(number < archive.constants.size(), "model.json refers to a tensor that is not there");
    set(parameter, archive.constants[number]);
  }
  for (const Json& attribute : repeated(module, "attributes")) {
    const int64_t number = quoted_integer(attribute.at("id"));
    if (number >= 0) set(attribute, &attributes.item(number));
  }
  for (const Json& child : repeated(module, "submodules"))
    set(child, add_listed_module(child, attributes, archive));
  require<Unsupported>(!module.contains("getStateAttributeId"),
                       "a module of this format may not have a __setstate__");

  const bool has_code = module.contains("torchscriptArena");
  const std::string name = archive.code.add_module_class(
      has_code ? text_of(module.at("torchscriptArena").at("key")) : "");
  return &archive.pickles.add({.kind = Pickled::Kind::kObject, .name = name, .items = {&state}});
}

}  // namespace

void read_first_format(ZipArchive& zip, const std::string& root, Archive& archive) {
  try {
    const Json model = parse_json(zip.text(root + "model.json", kMostModelJsonBytes));
    for (const Json& tensor : repeated(model, "tensors"))
      archive.constants.push_back(add_listed_tensor(tensor, root, archive.pickles));
    archive.pickles.numbered_tensors = archive.constants;
    const std::string entry = root + "attributes.pkl";
    const Pickled& attributes =
        zip.has(entry) ? archive.pickles.read(entry) : archive.pickles.add({});
    archive.module = add_listed_module(model.at("mainModule"), attributes, archive);
  } catch (const Json::exception& error) {
    fail("model.json is damaged: {}", cause_of(error));
  }
}

}  // namespace fuseline::script
