#include "formats/onnx/operation.h"

namespace fuseline::onnx {
namespace {

/// The values of an attribute's field `type`.
enum AttributeType : uint8_t {
  kOneFloat = 1,
  kOneInt = 2,
  kOneString = 3,
  kOneTensor = 4,
  kOneGraph = 5,
  kManyFloats = 6,
  kManyInts = 7,
  kManyStrings = 8,
};

}  // namespace

Operation::Operation(Terms inputs, std::vector<std::string_view> outputs, Attributes attributes,
                     int64_t version, Surroundings surroundings)
    : inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      attributes_(std::move(attributes)),
      version_(version),
      surroundings_(std::move(surroundings)) {}

Term Operation::optional_input(size_t index) {
  used_inputs_ = std::max(used_inputs_, index + 1);
  return index < inputs_.size() ? inputs_[index] : Term();
}

Term Operation::input(size_t index) {
  Term term = optional_input(index);
  require(!term.is_none(), "it lacks its input {}", index);
  return term;
}

Terms Operation::inputs(size_t first) {
  Terms terms;
  for (size_t index = first; index < inputs_.size(); ++index) terms.push_back(input(index));
  return terms;
}

std::optional<int64_t> Operation::declared_rank(size_t output) const {
  const Facts facts = has_output(output) ? surroundings_.declared_facts(outputs_[output]) : Facts();
  return facts.sizes ? std::optional<int64_t>(facts.sizes->size()) : std::nullopt;
}

std::optional<Message> Operation::find(std::string_view name, int64_t type) {
  const auto found = attributes_.find(name);
  if (found == attributes_.end()) return std::nullopt;
  used_attributes_.insert(found->first);
  require(found->second.integer(attribute_field::kType) == type,
          "its attribute '{}' has the wrong type", name);
  return found->second;
}

Message Operation::required(std::string_view name, int64_t type) {
  const std::optional<Message> attribute = find(name, type);
  if (!attribute) fail("it lacks the attribute '{}'", name);
  return *attribute;
}

int64_t Operation::integer(std::string_view name, std::optional<int64_t> otherwise) {
  if (otherwise && !has(name)) return *otherwise;
  return required(name, kOneInt).integer(attribute_field::kInt).value_or(0);
}

double Operation::real(std::string_view name, double otherwise) {
  const std::optional<Message> attribute = find(name, kOneFloat);
  if (!attribute) return static_cast<float>(otherwise);
  const std::vector<float> given = attribute->floats(attribute_field::kFloat);
  return given.empty() ? 0 : given.back();
}

std::string Operation::text(std::string_view name, std::string_view otherwise) {
  const std::optional<Message> attribute = find(name, kOneString);
  return std::string(attribute ? attribute->text(attribute_field::kString) : otherwise);
}

Dims Operation::integers(std::string_view name, Dims otherwise) {
  const std::optional<Message> attribute = find(name, kManyInts);
  return attribute ? attribute->integers(attribute_field::kInts) : std::move(otherwise);
}

std::vector<float> Operation::reals(std::string_view name) {
  return find(name, kManyFloats).value_or(Message()).floats(attribute_field::kFloats);
}

std::vector<std::string_view> Operation::texts(std::string_view name) {
  return find(name, kManyStrings).value_or(Message()).texts(attribute_field::kStrings);
}

Tensor Operation::tensor(std::string_view name) {
  return surroundings_.read_tensor(
      required(name, kOneTensor).message(attribute_field::kTensor).value_or(Message()));
}

Message Operation::graph(std::string_view name) {
  return required(name, kOneGraph).message(attribute_field::kGraph).value_or(Message());
}

int64_t Operation::choice(std::string_view name, std::initializer_list<std::string_view> choices) {
  const std::string given = text(name, *choices.begin());
  require<Unsupported>(contains(choices, given), "its {} '{}' is not supported", name, given);
  return std::ranges::find(choices, given) - choices.begin();
}

std::optional<Terms> Operation::integers_or_input(std::string_view name, size_t index) {
  if (has(name)) return Term(integers(name)).items;
  const Term given = optional_input(index);
  return given.is_none() ? std::nullopt : std::optional(integers_in(given));
}

Terms Operation::import_graph(const Message& graph, const Terms& inputs) const {
  return surroundings_.import_graph(graph, inputs);
}

std::optional<DType> Operation::widen() {
  std::optional<DType> first;
  for (Term& input : inputs_) {
    if (!input.is_tensor() || !is_half(input.dtype())) continue;
    first = first.value_or(input.dtype());
    input = cast(input, DType::kFloat32);
  }
  return first;
}

void Operation::require_all_used() const {
  for (size_t index = used_inputs_; index < inputs_.size(); ++index)
    require<Unsupported>(inputs_[index].is_none(), "its input {} is not supported", index);
  for (const auto& [name, attribute] : attributes_) {
    require<Unsupported>(used_attributes_.contains(name), "its attribute '{}' is not supported",
                         name);
  }
}

}  // namespace fuseline::onnx
