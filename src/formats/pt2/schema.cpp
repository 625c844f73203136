#include "formats/pt2/schema.h"

#include <algorithm>
#include <climits>
#include <limits>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/scanner.h"

namespace fuseline::pt2 {
namespace {

/// The schema numbers its enumerations differently from ATen.
struct Member {
  int64_t serialised;
  int64_t aten;
  std::string_view name;
};

// clang-format off
constexpr Member kScalarTypes[] = {
    {1, 0, "Byte"}, {2, 1, "Char"}, {3, 2, "Short"}, {4, 3, "Int"}, {5, 4, "Long"},
    {6, 5, "Half"}, {7, 6, "Float"}, {8, 7, "Double"}, {12, 11, "Bool"}, {13, 15, "BFloat16"},
    {9, 8, "ComplexHalf"}, {10, 9, "ComplexFloat"}, {11, 10, "ComplexDouble"},
    {28, 27, "UInt16"}, {34, 28, "UInt32"}, {35, 29, "UInt64"},
    {29, 24, "Float8_e4m3fn"}, {30, 23, "Float8_e5m2"}, {31, 26, "Float8_e4m3fnuz"},
    {32, 25, "Float8_e5m2fnuz"}, {33, 44, "Float8_e8m0fnu"},
};
constexpr Member kLayouts[] = {{7, 0}, {1, 1}, {2, 2}, {6, 3}, {3, 4}, {4, 5}, {5, 6}};
constexpr Member kMemoryFormats[] = {{1, 0}, {4, 1}, {2, 2}, {3, 3}};

/// The tag of each kind of list, and that of its items.
constexpr std::pair<std::string_view, std::string_view> kLists[] = {
    {"as_tensors", "as_tensor"}, {"as_ints", "as_int"}, {"as_floats", "as_float"},
    {"as_bools", "as_bool"}, {"as_strings", "as_string"}, {"as_sym_ints", "as_sym_int"},
    {"as_sym_floats", "as_sym_float"}, {"as_sym_bools", "as_sym_bool"},
    {"as_optional_tensors", "as_optional_tensor"}, {"as_nested_tensors", "as_tensors"},
    {"as_int_lists", "as_ints"}, {"as_float_lists", "as_floats"},
};
// clang-format on

const Member& find_member(const auto& members, const Json& number, std::string_view what) {
  const auto found = std::ranges::find(members, integer_of(number), &Member::serialised);
  if (found == std::end(members)) fail<Unsupported>("the {} {} is unknown", what, number.dump());
  return *found;
}

Json::const_iterator only_field(const Json& object) {
  require(object.is_object() && object.size() == 1,
          "it has a JSON {} where an object of one field belongs", object.type_name());
  return object.begin();
}

/// These tags wrap a choice between a name and a constant.
bool is_choice(const Tagged& argument) {
  return contains(std::initializer_list<std::string_view>{"as_sym_int", "as_sym_float",
                                                          "as_sym_bool", "as_optional_tensor"},
                  argument.tag);
}

double real_of(const Json& value) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (!value.is_string()) return value.get<double>();
  if (text_of(value) == "NaN") return std::numeric_limits<double>::quiet_NaN();
  require(text_of(value) == "Infinity" || text_of(value) == "-Infinity",
          "it has a string where a float belongs");
  return text_of(value)[0] == '-' ? -kInfinity : kInfinity;
}

std::string device_name(const Json& device) {
  const std::string& type = text_of(device.at("type"));
  const Json& index = device.at("index");
  require(!type.empty() && all_of(type, [](char c) { return c >= 'a' && c <= 'z'; }) &&
              (index.is_null() || integer_of(index) >= 0),
          "the name of a device is damaged");
  return index.is_null() ? type : type + ":" + index.dump();
}

PartialShape partial_shape(const Json& sizes) {
  require(sizes.size() <= kMaxRank, "a tensor may have at most {} dimensions", kMaxRank);
  return mapped(items_of(sizes), [](const Json& item) -> std::optional<IntExpr> {
    const Tagged size(item);
    if (size.tag != "as_int") return std::nullopt;
    require(integer_of(size.value) >= 0, "a tensor has a negative size or stride");
    return integer_of(size.value);
  });
}

/// Many nodes may get a copy, so it is cut to the longest that a path can be.
std::string printable(std::string_view text) {
  std::string result(text.substr(0, PATH_MAX));
  std::ranges::replace_if(result, [](unsigned char c) { return c < ' '; }, ' ');
  return result;
}

/// The innermost frame that is the user's, or failing that, PyTorch's.
std::string innermost_line(std::string_view trace) {
  constexpr std::string_view kFile = "File \"";
  constexpr std::string_view kLine = "\", line ";
  std::string own;
  std::string any;
  while (!trace.empty()) {
    const std::string_view frame = trace.substr(0, trace.find('\n'));
    trace.remove_prefix(std::min(frame.size() + 1, trace.size()));
    const size_t start = frame.find(kFile);
    const size_t end = frame.rfind(kLine);
    if (start == std::string_view::npos || end == std::string_view::npos ||
        end < start + kFile.size())
      continue;
    const std::string_view file = frame.substr(start + kFile.size(), end - start - kFile.size());
    const std::string_view rest = frame.substr(end + kLine.size());
    if (file.starts_with("<eval_with_key>")) continue;  // FX's own code, which has no file.
    any = fmt::format("{}:{}", file, rest.substr(0, rest.find(',')));
    if (!file.starts_with("torch/") && file.find("-packages/torch/") == std::string_view::npos)
      own = any;
  }
  return printable(own.empty() ? any : own);
}

/// The stack is `key,path,class` for each module, joined by semicolons.
std::string innermost_module(std::string_view stack) {
  if (stack.starts_with("_empty_nn_module_stack")) return "";
  const std::string_view without_class = stack.substr(0, stack.rfind(','));
  return printable(without_class.substr(without_class.rfind(',') + 1));
}

}  // namespace

Tagged::Tagged(const Json& object) : tag(only_field(object).key()), value(*object.begin()) {}

std::string_view dtype_name(const Json& scalar_type) {
  return find_member(kScalarTypes, scalar_type, "dtype").name;
}

std::optional<Datum> constant_of(const Tagged& argument) {
  const auto& [tag, value] = argument;
  if (is_choice(argument)) return constant_of(Tagged(value));
  if (tag == "as_none") return Datum();
  if (tag == "as_int") return integer_of(value);
  if (tag == "as_float") return real_of(value);
  if (tag == "as_complex") return Complex(real_of(value.at("real")), real_of(value.at("imag")));
  if (tag == "as_bool") return value.get<bool>();
  if (tag == "as_string") return text_of(value);
  if (tag == "as_device") return Device{device_name(value)};
  if (tag == "as_scalar_type") return find_member(kScalarTypes, value, "dtype").aten;
  if (tag == "as_layout") return find_member(kLayouts, value, "layout").aten;
  if (tag == "as_memory_format") return find_member(kMemoryFormats, value, "memory format").aten;
  return std::nullopt;
}

const std::string* name_of(const Tagged& argument) {
  if (is_choice(argument)) return name_of(Tagged(argument.value));
  if (argument.tag == "as_name") return &text_of(argument.value);
  return argument.tag == "as_tensor" ? &text_of(argument.value.at("name")) : nullptr;
}

std::optional<Json::array_t> list_items(const Tagged& argument) {
  for (const auto& tags : kLists) {
    if (argument.tag != tags.first) continue;
    return mapped(items_of(argument.value),
                  [&](const Json& item) { return Json::object({{tags.second, item}}); });
  }
  return std::nullopt;
}

TensorType tensor_type(const Json& meta) {
  require<Unsupported>(find_member(kLayouts, meta.at("layout"), "layout").aten == 0,
                       "only strided tensors are supported");
  TensorType type{.dtype_name = std::string(dtype_name(meta.at("dtype"))),
                  .sizes = partial_shape(meta.at("sizes")),
                  .strides = partial_shape(meta.at("strides")),
                  .device = device_name(meta.at("device"))};
  require(type.sizes->size() == type.strides->size(), "a tensor needs as many strides as sizes");
  count_elements(
      mapped(*type.sizes, [](const auto& size) { return size.value_or(1).constant_term(); }));
  if (type.sizes->empty()) type.strides.reset();
  return type;
}

Source source_of(const Json& node) {
  const Json& metadata = node.at("metadata");
  return {innermost_line(metadata.value("stack_trace", "")),
          innermost_module(metadata.value("nn_module_stack", ""))};
}

}  // namespace fuseline::pt2
