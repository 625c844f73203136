#include "ir/arguments.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;
using Range = IntExpr::Range;

/// A dimension of an argument for which the graph declares a size with names in it.
struct Sighting {
  IntExpr size;
  int64_t value;
  std::string input;
};

void collect_sightings(const Datum& argument, const Type& type, const std::string& name,
                       std::vector<Sighting>& sightings) {
  if (type.is(Kind::kOptional)) return collect_sightings(argument, type.element(), name, sightings);
  for (size_t index = 0; argument.items() && index < argument.items()->size(); ++index) {
    collect_sightings((*argument.items())[index], element_type(type, index),
                      fmt::format("{}[{}]", name, index), sightings);
  }
  const std::optional<PartialShape>& declared = type.details().sizes;
  if (!argument.is<Tensor>() || !declared) return;
  const Dims& actual = argument.as<Tensor>().sizes();
  for (size_t dim = 0; dim < std::min(actual.size(), declared->size()); ++dim) {
    const std::optional<IntExpr>& size = (*declared)[dim];
    if (size && !size->is_constant()) sightings.push_back({*size, actual[dim], name});
  }
}

/// The names' values, each from the first size that gives it.
class NamedSizes {
 public:
  NamedSizes(const Graph& graph, const std::vector<Datum>& arguments) {
    for (size_t index = 0; index < std::min(arguments.size(), graph.inputs().size()); ++index) {
      collect_sightings(arguments[index], graph.inputs()[index]->type, input_name(graph, index),
                        sightings_);
    }
    for (const Sighting& seen : sightings_) {
      if (seen.size.atom()) learn(seen);
    }
    for (size_t before = SIZE_MAX; std::exchange(before, known_.size()) != known_.size();) {
      for (const Sighting& seen : sightings_) learn(seen);
    }
  }

  void check(const DeclaredRanges& ranges) const {
    std::map<IntExpr, const Sighting*, IntExpr::Order> earlier;
    for (const Sighting& seen : sightings_) {
      const Sighting& first = *earlier.try_emplace(seen.size, &seen).first->second;
      require(first.value == seen.value,
              "the size {} is {} in the input {}, but {} in the input {}", seen.size.str(),
              first.value, first.input, seen.value, seen.input);
      const IntExpr value = with_values(seen.size);
      if (!value.is_constant() || value == seen.value) continue;
      const std::string name = seen.size.symbols().front().str();
      require(origins_.at(name) != &seen, "the size {} cannot be {}, as it is in the input {}",
              seen.size.str(), seen.value, seen.input);
      fail("the size {} is {}, but {} in the input {}; {} is {} in the input {}", seen.size.str(),
           value.str(), seen.value, seen.input, name, values.at(name), origins_.at(name)->input);
    }
    for (const auto& [name, value] : values)
      check_range(value, ranges.of(name), "the size " + name, origins_.at(name)->input);
  }

  static void check_range(int64_t value, Range range, const std::string& subject,
                          const std::string& input) {
    require(value >= range.low && value <= range.high,
            "{} is {} in the input {}, but must be at {} {}", subject, value, input,
            value < range.low ? "least" : "most", value < range.low ? range.low : range.high);
  }

  std::map<std::string, int64_t> values;

 private:
  IntExpr with_values(const IntExpr& size) const {
    return size.substitute([&](const Atom& atom) -> std::optional<IntExpr> {
      const auto found = values.find(atom.name);
      return found == values.end() ? std::nullopt : std::optional(found->second);
    });
  }

  void learn(const Sighting& seen) {
    const std::optional<LinearSize> linear = LinearSize::of(seen.size, known_);
    if (!linear) return;
    const std::string name = linear->symbol.str();
    values[name] =
        floor_div(seen.value - with_values(linear->rest), linear->factor).constant_term();
    origins_[name] = &seen;
    known_.push_back(linear->symbol);
  }

  std::vector<Sighting> sightings_;
  Shape known_;
  std::map<std::string, const Sighting*> origins_;
};

bool fits(const Tensor& tensor, const TensorType& type) {
  tensor.span();  // Refuses negative strides.
  if (!type.dtype_name.empty() && type.dtype() != tensor.dtype()) return false;
  return !type.sizes || std::ranges::equal(*type.sizes, tensor.sizes(),
                                           [](const std::optional<IntExpr>& size, int64_t actual) {
                                             return !size || !size->is_constant() ||
                                                    *size == actual;
                                           });
}

void check_type(const Datum& argument, const Type& type, const std::string& name) {
  if (type.is(Kind::kOptional) && !argument.is<None>())
    return check_type(argument, type.element(), name);
  const bool is_tensor = argument.is<Tensor>();
  if (!type.admits(Type::of(argument)) ||
      (is_tensor && !fits(argument.as<Tensor>(), type.details()))) {
    fail("the input {} must be {}, but is {}", name, type.str(),
         is_tensor ? argument.as<Tensor>().str() : Type::of(argument).str());
  }
  for (size_t index = 0; argument.items() && index < argument.items()->size(); ++index) {
    check_type((*argument.items())[index], element_type(type, index),
               fmt::format("{}[{}]", name, index));
  }
}

Datum converted(const Datum& argument, const Type& type) {
  if (type.is(Kind::kOptional)) return converted(argument, type.element());
  if (type.is(Kind::kFloat) && argument.is<int64_t>())
    return static_cast<double>(argument.as<int64_t>());
  if (type.is(Kind::kDevice) && argument.is<std::string>())
    return Device{argument.as<std::string>()};
  const bool is_container =
      argument.is<Dict>() ? type.is(Kind::kDict) : type.is(Kind::kList) || type.is(Kind::kTuple);
  if (!argument.items() || !is_container) return argument;

  std::vector<Datum> items;
  for (const Datum& item : *argument.items())
    items.push_back(converted(item, element_type(type, items.size())));
  if (argument.is<Dict>()) return Dict{std::move(items)};
  return type.is(Kind::kList) ? Datum(List{std::move(items)}) : Datum(Tuple{std::move(items)});
}

std::string name_in(const Node& node) {
  const Attribute* attribute = node.find_attribute("size");
  const IntExpr* size = attribute ? std::get_if<IntExpr>(&attribute->value) : nullptr;
  require(size && size->atom() && size->atom()->kind == Atom::Kind::kSymbol,
          "{} needs an input, or a name as in [size=size(n)]{}", kSizeRange,
          whereabouts(node.source));
  return size->str();
}

}  // namespace

DeclaredRanges::DeclaredRanges(const Graph& graph) {
  for (const Node* node : graph.nodes()) {
    if (node->kind != kSizeRange) continue;
    Range& range =
        node->inputs().empty()
            ? sizes.try_emplace(name_in(*node), Range{0, INT64_MAX}).first->second
            : integers.try_emplace(node->inputs()[0], Range{INT64_MIN, INT64_MAX}).first->second;
    if (node->find_attribute("min"))
      range.low = std::max(range.low, node->attribute("min").as<int64_t>());
    if (node->find_attribute("max"))
      range.high = std::min(range.high, node->attribute("max").as<int64_t>());
  }
}

Range DeclaredRanges::of(const std::string& name) const {
  const auto found = sizes.find(name);
  return found == sizes.end() ? Range{0, INT64_MAX} : found->second;
}

std::optional<LinearSize> LinearSize::of(const IntExpr& size, const Shape& known) {
  Shape unknown = size.symbols();
  std::erase_if(unknown, [&](const IntExpr& symbol) { return contains(known, symbol); });
  if (unknown.size() != 1) return std::nullopt;
  const std::optional<IntExpr> factor = size.stride_along(unknown[0]);
  if (!factor || !factor->is_constant()) return std::nullopt;
  return LinearSize{unknown[0], factor->constant_term(), size - *factor * unknown[0]};
}

std::map<std::string, int64_t> named_sizes(const Graph& graph,
                                           const std::vector<Datum>& arguments) {
  return NamedSizes(graph, arguments).values;
}

Type element_type(const Type& type, size_t index) {
  if (type.is(Kind::kDict)) return Type::tuple(type.elements());
  if (type.is(Kind::kOptional)) return element_type(type.element(), index);
  if (type.is(Kind::kList)) return type.element();
  return type.is(Kind::kTuple) && index < type.elements().size() ? type.elements()[index] : Type();
}

std::string input_name(const Graph& graph, size_t index) {
  const std::string& name = graph.inputs()[index]->name;
  return "%" + (name.empty() ? std::to_string(index) : name);
}

std::vector<Datum> conform_arguments(const Graph& graph, const std::vector<Datum>& arguments) {
  const std::vector<Value*>& inputs = graph.inputs();
  require(arguments.size() == inputs.size(), "the graph takes {} arguments, but got {}",
          inputs.size(), arguments.size());
  const DeclaredRanges ranges(graph);
  std::vector<Datum> conformed;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Value* input = inputs[index];
    const Datum& argument = conformed.emplace_back(converted(arguments[index], input->type));
    check_type(argument, input->type, input_name(graph, index));
    if (ranges.integers.contains(input) && argument.is<int64_t>()) {
      NamedSizes::check_range(argument.as<int64_t>(), ranges.integers.at(input), "the int",
                              input_name(graph, index));
    }
  }
  NamedSizes(graph, conformed).check(ranges);
  return conformed;
}

}  // namespace fuseline
