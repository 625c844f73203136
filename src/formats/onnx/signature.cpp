#include "formats/onnx/signature.h"

#include <map>
#include <set>

#include "formats/onnx/tensors.h"
#include "fuseline/support/ranges.h"

namespace fuseline::onnx {
namespace {

constexpr size_t kMostNameBytes = 1024;

std::string name_in(const Message& declaration) {
  const std::string_view name = declaration.text(value_field::kName);
  require(!name.empty() && name.size() <= kMostNameBytes,
          "the name of an input or an output must have 1 to {} bytes", kMostNameBytes);
  return std::string(name);
}

std::vector<Message> dimensions_of(const Message& shape) {
  std::vector<Message> dimensions = shape.messages(shape_field::kDimensions);
  require(dimensions.size() <= kMaxRank, "a tensor may have at most {} dimensions", kMaxRank);
  return dimensions;
}

class InputTypes {
 public:
  /// `facts` gets those of the tensors within.
  Type read(const Message& type, Facts& facts) {
    const std::optional<Message> optional = type.message(type_field::kOptional);
    return optional ? Type::optional(read_present(element_of(*optional), facts))
                    : read_present(type, facts);
  }

 private:
  static Message element_of(const Message& container) {
    return container.message(type_field::kElement).value_or(Message());
  }

  Type read_present(const Message& type, Facts& facts) {
    const std::optional<Message> sequence = type.message(type_field::kSequence);
    if (!sequence) return read_tensor(type, facts);
    read_tensor(element_of(*sequence), facts);
    facts = facts.without_sizes();
    return Type::list(Type::tensor());
  }

  Type read_tensor(const Message& type, Facts& facts) {
    const std::optional<Message> tensor = type.message(type_field::kTensor);
    if (!tensor) fail<Unsupported>("only tensors, sequences of them and optionals are supported");
    const DType dtype = dtype_of_code(tensor->integer(type_field::kElement).value_or(0));
    TensorType details{.dtype_name = std::string(info(dtype).ir_name)};
    facts = {dtype};
    const std::optional<Message> shape = tensor->message(type_field::kShape);
    if (!shape) return Type::tensor(details);

    PartialShape sizes;
    Facts::Sizes fixed;
    for (const Message& dimension : dimensions_of(*shape)) {
      const int64_t size = dimension.integer(shape_field::kValue).value_or(-1);
      fixed.push_back(size < 0 ? std::nullopt : std::optional(size));
      sizes.push_back(size < 0 ? symbol_for(dimension.text(shape_field::kName)) : IntExpr(size));
    }
    count_elements(mapped(fixed, [](std::optional<int64_t> size) { return size.value_or(1); }));
    details.sizes = std::move(sizes);
    facts.sizes = std::move(fixed);
    return Type::tensor(details);
  }

  /// An axis may have any text for its name, and a size has an identifier. A question mark is what
  /// several tools write for no name.
  std::optional<IntExpr> symbol_for(std::string_view axis) {
    if (axis.empty() || axis == "?") return std::nullopt;
    const auto [place, is_new] = symbols_.try_emplace(axis, axis.substr(0, kMostNameBytes));
    std::string& name = place->second;
    if (!is_new) return IntExpr::symbol(name);
    std::ranges::replace_if(name, [](unsigned char c) { return c > 127 || !std::isalnum(c); }, '_');
    if (std::isdigit(name[0]) || contains(kReserved, name)) name.insert(0, "_");
    while (!taken_.insert(name).second) name += fmt::format("_{}", taken_.size());
    return IntExpr::symbol(name);
  }

  /// In a type's text, these words mean something else.
  static constexpr std::string_view kReserved[] = {"div",     "mod",    "min",          "SS",
                                                   "strides", "device", "requires_grad"};

  std::map<std::string_view, std::string> symbols_;
  std::set<std::string> taken_;
};

}  // namespace

std::vector<Message> true_inputs(const Message& graph) {
  std::set<std::string_view> weights;
  for (const Message& tensor : graph.messages(graph_field::kInitializers))
    weights.insert(tensor.text(tensor_field::kName));
  std::vector<Message> inputs = graph.messages(graph_field::kInputs);
  std::erase_if(inputs, [&](const Message& input) {
    return weights.contains(input.text(value_field::kName));
  });
  return inputs;
}

Terms declare_inputs(const Message& graph, GraphBuilder& builder) {
  InputTypes types;
  return mapped(true_inputs(graph), [&](const Message& input) {
    const std::string name = name_in(input);
    try {
      Facts facts;
      const Type type = types.read(input.message(value_field::kType).value_or(Message()), facts);
      return Term::of(builder.graph.add_input(type, name), facts);
    } catch (Error& error) {
      error.add_context(fmt::format("the input '{}': ", name));
      throw;
    }
  });
}

std::vector<std::string> output_names(const Message& graph) {
  return mapped(graph.messages(graph_field::kOutputs), name_in);
}

Facts declared_facts(const Message& declaration) {
  const Message type = declaration.message(value_field::kType).value_or(Message());
  const Message tensor = type.message(type_field::kTensor).value_or(Message());
  Facts facts;
  if (const int64_t code = tensor.integer(type_field::kElement).value_or(0))
    facts.dtype = dtype_of_code(code);
  if (const std::optional<Message> shape = tensor.message(type_field::kShape))
    facts.sizes = Facts::Sizes(dimensions_of(*shape).size());
  return facts;
}

}  // namespace fuseline::onnx
