#include "ir/arguments.h"

#include <map>

#include "support/error.h"
#include "support/ranges.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;

const Type& element_type(const Type& type, size_t index) {
  static const Type any;
  if (type.is(Kind::kList)) return type.element();
  return type.is(Kind::kTuple) && index < type.elements().size() ? type.elements()[index] : any;
}

class Checker {
 public:
  void check(const Datum& argument, const Type& type, const std::string& name) {
    if (type.is(Kind::kOptional) && !argument.is<None>())
      return check(argument, type.element(), name);
    const bool is_tensor = argument.is<Tensor>();
    if (!type.admits(Type::of(argument)) ||
        (is_tensor && !fits(argument.as<Tensor>(), type.details(), name))) {
      fail("the input {} must be {}, but is {}", name, type.str(),
           is_tensor ? argument.as<Tensor>().str() : Type::of(argument).str());
    }
    for (size_t index = 0; argument.items() && index < argument.items()->size(); ++index) {
      check((*argument.items())[index], element_type(type, index),
            fmt::format("{}[{}]", name, index));
    }
  }

  /// Sizes such as `2*n` can be judged only when all inputs have been seen.
  void check_derived_sizes() const {
    for (const auto& [size, seen] : sizes_) {
      const IntExpr value = size.substitute([&](const Atom& atom) -> std::optional<IntExpr> {
        const auto found = sizes_.find(IntExpr::symbol(atom.name));
        return found == sizes_.end() ? std::nullopt : std::optional(found->second.value);
      });
      require(!value.is_constant() || value == seen.value,
              "the size {} is {}, but {} in the input {}", size.str(), value.str(), seen.value,
              seen.input);
    }
  }

 private:
  struct Sighting {
    int64_t value;
    std::string input;
  };

  bool fits(const Tensor& tensor, const TensorType& type, const std::string& name) {
    tensor.span();  // Refuses negative strides.
    if (!type.dtype_name.empty() && type.dtype() != tensor.dtype()) return false;
    if (!type.sizes) return true;
    if (type.sizes->size() != tensor.sizes().size()) return false;
    for (size_t dim = 0; dim < tensor.sizes().size(); ++dim) {
      const std::optional<IntExpr>& size = (*type.sizes)[dim];
      const int64_t actual = tensor.sizes()[dim];
      if (!size) continue;
      if (size->is_constant() && *size != actual) return false;
      const Sighting& first = sizes_.try_emplace(*size, Sighting{actual, name}).first->second;
      require(first.value == actual, "the size {} is {} in the input {}, but {} in the input {}",
              size->str(), first.value, first.input, actual, name);
    }
    return true;
  }

  std::map<IntExpr, Sighting, IntExpr::Order> sizes_;
};

Datum converted(const Datum& argument, const Type& type) {
  if (type.is(Kind::kOptional)) return converted(argument, type.element());
  if (type.is(Kind::kFloat) && argument.is<int64_t>())
    return static_cast<double>(argument.as<int64_t>());
  if (type.is(Kind::kDevice) && argument.is<std::string>())
    return Device{argument.as<std::string>()};
  if (!argument.items() || !(type.is(Kind::kList) || type.is(Kind::kTuple))) return argument;

  std::vector<Datum> items;
  for (const Datum& item : *argument.items())
    items.push_back(converted(item, element_type(type, items.size())));
  return type.is(Kind::kList) ? Datum(List{std::move(items)}) : Datum(Tuple{std::move(items)});
}

}  // namespace

std::vector<Datum> conform_arguments(const Graph& graph, const std::vector<Datum>& arguments) {
  const std::vector<Value*>& inputs = graph.inputs();
  require(arguments.size() == inputs.size(), "the graph takes {} arguments, but got {}",
          inputs.size(), arguments.size());
  Checker checker;
  std::vector<Datum> conformed;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Value& input = *inputs[index];
    checker.check(conformed.emplace_back(converted(arguments[index], input.type)), input.type,
                  "%" + (input.name.empty() ? std::to_string(index) : input.name));
  }
  checker.check_derived_sizes();
  return conformed;
}

}  // namespace fuseline
