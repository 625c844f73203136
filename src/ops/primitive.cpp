#include "ops/primitive.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

constexpr ScalarOpInfo kScalarOps[] = {
    {"cast", 1, 1},       {"bit_cast", 1, 1},    {"where", 3, 1},      {"fma", 3, 1},
    {"add", 2, 1},        {"sub", 2, 1},         {"mul", 2, 1},        {"div", 2, 8},
    {"rem", 2, 100},      {"maximum", 2, 2},     {"minimum", 2, 2},    {"larger", 2, 1},
    {"smaller", 2, 1},    {"and", 2, 1},         {"or", 2, 1},         {"xor", 2, 1},
    {"shift_left", 2, 2}, {"shift_right", 2, 2}, {"copysign", 2, 1},   {"equal", 2, 1},
    {"not_equal", 2, 1},  {"less", 2, 1},        {"less_equal", 2, 1}, {"neg", 1, 1},
    {"abs", 1, 1},        {"floor", 1, 1},       {"ceil", 1, 1},       {"trunc", 1, 1},
    {"round", 1, 1},      {"sqrt", 1, 8},        {"exp", 1, 14},       {"expm1", 1, 18},
    {"decay", 1, 11},     {"log", 1, 20},        {"log2", 1, 70},      {"log10", 1, 70},
    {"log1p", 1, 35},     {"sigmoid", 1, 22},    {"tanh", 1, 25},      {"erf", 1, 30},
    {"erfc", 1, 200},     {"sin", 1, 25},        {"cos", 1, 25},       {"tan", 1, 35},
    {"lgamma", 1, 400},   {"logaddexp", 2, 55},  {"atan2", 2, 35},     {"pow", 2, 120},
};
static_assert(std::size(kScalarOps) == static_cast<size_t>(ScalarOp::kPow) + 1);

/// In the order of `Primitive::Kind`. A map is named for its operation.
constexpr std::string_view kKindNames[] = {
    "",     "literal", "size",        "iota",  "cat",    "gather",      "reduce", "matmul",
    "scan", "sort",    "convolution", "write", "rotate", "segment_sum", "fourier"};
constexpr std::string_view kSortMethods[] = {"stable", "unstable", "top", "unordered_top",
                                             "select"};
constexpr std::string_view kPrefix = "fl::";

ScalarOp scalar_op_named(std::string_view name) {
  for (size_t index = 0; index < std::size(kScalarOps); ++index) {
    if (kScalarOps[index].name == name) return static_cast<ScalarOp>(index);
  }
  fail("there is no primitive '{}'", name);
}

IntExpr size_attribute(const Node& node, std::string_view name) {
  const Attribute* attribute = node.find_attribute(name);
  const IntExpr* size = attribute ? std::get_if<IntExpr>(&attribute->value) : nullptr;
  return size ? *size : IntExpr(node.attribute(name).as<int64_t>());
}

Datum as_list(const Dims& numbers) { return List{{numbers.begin(), numbers.end()}}; }

Dims list_attribute(const Node& node, std::string_view name) {
  return mapped(node.attribute(name).as<List>().items,
                [](const Datum& number) { return number.as<int64_t>(); });
}

}  // namespace

const ScalarOpInfo& info(ScalarOp op) { return kScalarOps[static_cast<int>(op)]; }

bool is_defined(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  if (op == kCast || op == kWhere) return true;
  if (op == kBitCast) return dtype != DType::kBool;
  if (is_half(dtype)) return false;
  if (is_comparison(op) || (op >= kMaximum && op <= kSmaller)) return true;
  if (op >= kAnd && op <= kXor) return !is_floating(dtype);
  if (op == kShiftLeft || op == kShiftRight) return is_integer(dtype);
  if (op <= kRem || op == kNeg || op == kAbs || op == kPow) return dtype != DType::kBool;
  return is_floating(dtype);
}

Scalar identity_of(ScalarOp op, DType dtype) {
  switch (op) {
    case ScalarOp::kAdd: return Scalar(0).to(dtype);
    case ScalarOp::kMul: return Scalar(1).to(dtype);
    case ScalarOp::kLogAddExp:
    case ScalarOp::kMaximum:
    case ScalarOp::kLarger: return Scalar::lowest(dtype);
    case ScalarOp::kMinimum:
    case ScalarOp::kSmaller: return Scalar::highest(dtype);
    default: fail("'{}' is not a reduction", info(op).name);
  }
}

std::string Primitive::node_kind() const {
  return std::string(kPrefix).append(
      kind == Primitive::Kind::kMap ? info(op).name : kKindNames[static_cast<int>(kind)]);
}

std::vector<Attribute> Primitive::attributes() const {
  if (is_check) {
    Primitive plain = *this;
    plain.is_check = false;
    std::vector<Attribute> all = plain.attributes();
    all.push_back({std::string(kCheckAttribute), Datum(1)});
    return all;
  }
  switch (kind) {
    case Primitive::Kind::kLiteral:
      return {{"value", is_floating(literal.dtype()) ? Datum(literal.real()) : literal.integer()}};
    case Primitive::Kind::kRotate:
    case Primitive::Kind::kSize: return {{"value", size}};
    case Primitive::Kind::kFourier:
      return {{"length", size}, {"sign", Datum(dims[0])}, {"scale", Datum(literal.real())}};
    case Primitive::Kind::kCat: return {{"dim", Datum(dims[0])}};
    case Primitive::Kind::kGather:
      if (!complaint.empty())
        return {{"wraps", Datum(int64_t{wraps})}, {"complaint", Datum(complaint)}};
      return {{"wraps", Datum(int64_t{wraps})}};
    case Primitive::Kind::kSort:
      return {{"dim", Datum(dims[0])},
              {"method", Datum(std::string(kSortMethods[static_cast<int>(method)]))}};
    case Primitive::Kind::kWrite:
      return {{"op", Datum(std::string(info(op).name))}, {"wraps", Datum(int64_t{wraps})}};
    case Primitive::Kind::kScan:
    case Primitive::Kind::kReduce:
      return {{"op", Datum(std::string(info(op).name))}, {"dims", as_list(dims)}};
    default: break;
  }
  std::vector<Attribute> result;
  if (kind == Primitive::Kind::kConvolution) {
    result = {{"strides", as_list(window.strides)},
              {"before", as_list(window.before)},
              {"after", as_list(window.after)},
              {"dilations", as_list(window.dilations)}};
  }
  if (has_bounded_weights) result.push_back({"bounded", Datum(int64_t{1})});
  return result;
}

Primitive Primitive::of(const Node& node) {
  const std::string_view name = std::string_view(node.kind).substr(kPrefix.size());
  const auto* named = std::find(std::begin(kKindNames), std::end(kKindNames), name);
  const bool is_check = node.find_attribute(kCheckAttribute) != nullptr;
  if (named == std::end(kKindNames))
    return {.kind = Primitive::Kind::kMap, .op = scalar_op_named(name), .is_check = is_check};

  Primitive primitive{.kind = static_cast<Primitive::Kind>(named - std::begin(kKindNames)),
                      .has_bounded_weights = node.find_attribute("bounded") != nullptr,
                      .is_check = is_check};
  if (primitive.kind == Primitive::Kind::kLiteral) {
    const Datum& value = node.attribute("value");
    const Scalar literal = value.is<double>() ? Scalar(value.as<double>()) : value.as<int64_t>();
    primitive.literal = literal.to(dtype_of(*node.output()));
  } else if (primitive.kind == Primitive::Kind::kSize ||
             primitive.kind == Primitive::Kind::kRotate) {
    primitive.size = size_attribute(node, "value");
  } else if (primitive.kind == Primitive::Kind::kFourier) {
    primitive.size = size_attribute(node, "length");
    primitive.dims = {node.attribute("sign").as<int64_t>()};
    primitive.literal = node.attribute("scale").as<double>();
  } else if (primitive.kind == Primitive::Kind::kCat) {
    primitive.dims = {node.attribute("dim").as<int64_t>()};
  } else if (primitive.kind == Primitive::Kind::kGather) {
    primitive.wraps = node.attribute("wraps").as<int64_t>() != 0;
    if (node.find_attribute("complaint"))
      primitive.complaint = node.attribute("complaint").as<std::string>();
  } else if (primitive.kind == Primitive::Kind::kSort) {
    const std::string& method = node.attribute("method").as<std::string>();
    const auto* found = std::find(std::begin(kSortMethods), std::end(kSortMethods), method);
    require(found != std::end(kSortMethods), "there is no sorting method '{}'", method);
    primitive.dims = {node.attribute("dim").as<int64_t>()};
    primitive.method = static_cast<SortMethod>(found - std::begin(kSortMethods));
  } else if (primitive.kind == Primitive::Kind::kWrite) {
    primitive.op = scalar_op_named(node.attribute("op").as<std::string>());
    primitive.wraps = node.attribute("wraps").as<int64_t>() != 0;
  } else if (primitive.kind == Primitive::Kind::kReduce ||
             primitive.kind == Primitive::Kind::kScan) {
    primitive.op = scalar_op_named(node.attribute("op").as<std::string>());
    primitive.dims = list_attribute(node, "dims");
  } else if (primitive.kind == Primitive::Kind::kConvolution) {
    primitive.window = {list_attribute(node, "strides"), list_attribute(node, "before"),
                        list_attribute(node, "after"), list_attribute(node, "dilations")};
  }
  return primitive;
}

std::vector<std::string> Primitive::node_kinds() {
  std::vector<std::string> kinds;
  for (const ScalarOpInfo& op : kScalarOps) kinds.push_back(std::string(kPrefix).append(op.name));
  for (const std::string_view name : kKindNames) {
    if (!name.empty() && name != "write") kinds.push_back(std::string(kPrefix).append(name));
  }
  return kinds;
}

Shape Primitive::Window::result_sizes(const Shape& input, const Shape& weight) const {
  Shape sizes{input[0], weight[0]};
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    const IntExpr reach = (weight[dim + 2] - 1) * dilations[dim] + 1;
    sizes.push_back(floor_div(input[dim + 2] + before[dim] + after[dim] - reach, strides[dim]) + 1);
  }
  return sizes;
}

Node* create_view(Graph& graph, Value* base, const Layout& layout) {
  Node* node = graph.create(kView, {base}, {Type::tensor(dtype_of(*base), layout)});
  node->attributes.push_back({"offset", layout.offset});
  if (layout.offset.is_constant()) node->attributes[0].value = Datum(layout.offset.constant_term());
  return node;
}

const Value* root_of(const Value* value) {
  return value->node()->kind == kView ? value->node()->inputs()[0] : value;
}

const Node* made_by(const Value* value, ScalarOp op) {
  const Node* node = root_of(value)->node();
  return node->kind == Primitive{Primitive::Kind::kMap, op}.node_kind() ? node : nullptr;
}

bool is_scaled_by_row(const Node& node) {
  if (node.kind != Primitive{Primitive::Kind::kMap, ScalarOp::kMul}.node_kind()) return false;
  const Layout factor = layout_of(*node.inputs()[1]);
  for (int64_t dim = 1; dim < factor.rank(); ++dim) {
    if (factor.sizes[dim] != 1 && factor.strides[dim] != 0) return false;
  }
  return is_floating(dtype_of(*node.output())) && factor.rank() > 0 &&
         layout_of(*node.inputs()[0]).rank() > 0;
}

Layout layout_of(const Value& value) {
  std::optional<Layout> layout = value.type.details().layout();
  if (!layout) fail("a primitive's type needs all its sizes, unlike {}", value.type.str());
  if (value.node()->kind == kView) layout->offset = size_attribute(*value.node(), "offset");
  return *std::move(layout);
}

DType dtype_of(const Value& value) {
  const std::optional<DType> dtype = value.type.details().dtype();
  if (!dtype) fail("a primitive's type needs a dtype, unlike {}", value.type.str());
  return *dtype;
}

std::string index_error(int64_t index, int64_t size) {
  return fmt::format("index {} is out of range for a dimension of size {}", index, size);
}

}  // namespace fuseline
