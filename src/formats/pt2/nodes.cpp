#include "formats/pt2/nodes.h"

#include <unordered_map>

#include "formats/pt2/schema.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ops/operator.h"

namespace fuseline::pt2 {
namespace {

using Kind = Type::Kind;
using Values = std::vector<Value*>;

constexpr std::string_view kOperators = "torch.ops.";
constexpr int64_t kPositional = 1;

/// A loop's condition is imported twice, and so are the loops within it.
constexpr int kMostNestedConditions = 4;

Tagged argument_at(const Json& node, size_t index) {
  return Tagged(node.at("inputs").at(index).at("arg"));
}

const Json& subgraph_at(const Json& node, size_t index) {
  return node.at("inputs").at(index).at("arg").at("as_graph").at("graph");
}

/// The values of one serialised graph, by name. A subgraph sees only what it is passed.
class NodeReader {
 public:
  NodeReader(const Json& graph, GraphBuilder& builder, int conditions)
      : graph_(graph), builder_(builder), conditions_(conditions) {}

  Values import(const Values& inputs) {
    define(items_of(graph_.at("inputs")), inputs);
    const Source outer = builder_.source;
    for (const Json& node : items_of(graph_.at("nodes"))) {
      builder_.source = source_of(node);
      if (builder_.source.mark.empty()) builder_.source.mark = outer.mark;
      import_node(node);
    }
    builder_.source = outer;
    return values_of(items_of(graph_.at("outputs")));
  }

 private:
  void import_node(const Json& node) {
    const std::string& target = text_of(node.at("target"));
    if (!target.starts_with(kOperators)) return import_function(node, target);
    const std::string name = target.substr(kOperators.size());

    // The inputs' types hold the same facts, and there is no autograd.
    if (name == "aten._assert_tensor_metadata.default") return;
    if (name == "aten.detach_.default")
      return define(results_of(node), {value(argument_at(node, 0))});
    if (name == "higher_order.wrap_with_set_grad_enabled") return inline_call(node, 1);
    if (name == "higher_order.wrap_with_autocast" && argument_at(node, 2).value == false)
      return inline_call(node, 4);
    if (name == "higher_order.cond") return import_cond(node);
    if (name == "higher_order.while_loop") return import_while_loop(node);
    import_operator(node, name);
  }

  void import_function(const Json& node, const std::string& target) {
    const std::string name = target.substr(target.rfind('.') + 1);
    const Json::array_t results = results_of(node);
    const bool gives_number = results.size() == 1 && Tagged(results[0]).tag.starts_with("as_sym_");
    Value* number = gives_number ? builder_.number(name, arguments_from(node, 0)) : nullptr;
    if (!number) return finish(node, "python::" + name, known_arguments(node));
    define(results, {number});
  }

  /// `name` is as in `aten.add.Tensor`.
  void import_operator(const Json& node, const std::string& name) {
    const size_t first = name.find('.');
    require(first != std::string::npos, "the operator's name {} is damaged", name);
    const size_t second = std::min(name.find('.', first + 1), name.size());
    const std::string kind =
        name.substr(0, first) + "::" + name.substr(first + 1, second - first - 1);
    std::string overload = name.substr(std::min(second + 1, name.size()));
    if (overload == "default") overload.clear();

    if (const Schema* schema = find_schema(kind, overload))
      return finish(node, kind, in_schema_order(node, *schema));
    finish(node, kind, known_arguments(node), {{"overload", Datum(overload)}});
  }

  /// An archive leaves out the arguments that have their defaults.
  Values in_schema_order(const Json& node, const Schema& schema) {
    const std::vector<Parameter>& parameters = schema.arguments;
    Values arguments(parameters.size());
    size_t position = 0;
    for (const Json& given : items_of(node.at("inputs"))) {
      const std::string& name = text_of(given.at("name"));
      const size_t index =
          given.contains("kind") && given["kind"] == kPositional
              ? position++
              : std::ranges::find(parameters, name, &Parameter::name) - parameters.begin();
      require<Unsupported>(index < parameters.size(), "{} has no argument named '{}'{}",
                           schema.name, name, whereabouts(builder_.source));
      arguments[index] = value(Tagged(given.at("arg")));
    }
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (arguments[index]) continue;
      const std::optional<Datum>& usual = parameters[index].default_value;
      if (!usual) fail("{} lacks its argument '{}'", schema.name, parameters[index].name);
      arguments[index] = builder_.constant(*usual);
    }
    return arguments;
  }

  void finish(const Json& node, const std::string& kind, const Values& arguments,
              std::vector<Attribute> attributes = {}) {
    const Json::array_t& outputs = items_of(node.at("outputs"));
    Node* made = builder_.insert(kind, arguments, types_of(outputs));
    made->attributes = std::move(attributes);
    for (size_t index = 0; index < outputs.size(); ++index) {
      Value* output = made->outputs()[index];
      if (const std::optional<Json::array_t> items = list_items(Tagged(outputs[index]))) {
        define(*items, builder_.insert("prim::ListUnpack", {output}, types_of(*items))->outputs());
      } else {
        define({outputs[index]}, {output});
      }
    }
  }

  /// The subgraph is argument number `index`, and takes those after it.
  void inline_call(const Json& node, size_t index) {
    define(results_of(node), call(subgraph_at(node, index), arguments_from(node, index + 1)));
  }

  void import_cond(const Json& node) {
    const Values operands = items(argument_at(node, 3));
    const auto side = [&](size_t index) {
      return [&, index](const Values&) { return call(subgraph_at(node, index), operands); };
    };
    define(results_of(node), builder_.branch(value(argument_at(node, 0)), side(1), side(2)));
  }

  void import_while_loop(const Json& node) {
    require(conditions_ < kMostNestedConditions,
            "loops are nested more than {} deep in the conditions of loops", kMostNestedConditions);
    const Values fixed = items(argument_at(node, 3));
    const auto part = [&](size_t index, int conditions) {
      return [&, index, conditions](Values carried) {
        append(carried, fixed);
        return NodeReader(subgraph_at(node, index), builder_, conditions).import(carried);
      };
    };
    define(results_of(node), builder_.loop(items(argument_at(node, 2)), part(0, conditions_ + 1),
                                           part(1, conditions_)));
  }

  Values call(const Json& graph, const Values& inputs) {
    return NodeReader(graph, builder_, conditions_).import(inputs);
  }

  /// The outputs of a node, with the items of a list in its place.
  static Json::array_t results_of(const Json& node) {
    Json::array_t results;
    for (const Json& output : items_of(node.at("outputs")))
      append(results, list_items(Tagged(output)).value_or(Json::array_t{output}));
    return results;
  }

  std::vector<Type> types_of(const Json::array_t& outputs) const {
    return mapped(outputs, [&](const Json& output) -> Type {
      const Tagged tagged(output);
      if (tagged.tag == "as_tensor")
        return Type::tensor(tensor_type(graph_.at("tensor_values").at(*name_of(tagged))));
      if (tagged.tag == "as_tensors") return Type::list(Type::tensor());
      if (tagged.tag == "as_sym_int") return Kind::kInt;
      if (tagged.tag == "as_sym_float") return Kind::kFloat;
      return tagged.tag == "as_sym_bool" ? Kind::kBool : Kind::kUntyped;
    });
  }

  void define(const Json::array_t& names, const Values& values) {
    require(names.size() == values.size(), "it names {} values where there are {}{}", names.size(),
            values.size(), whereabouts(builder_.source));
    for (size_t index = 0; index < names.size(); ++index) {
      const std::string* name = name_of(Tagged(names[index]));
      if (!name) continue;
      values_[*name] = values[index];
      if (values[index]->name.empty() && !values[index]->constant()) values[index]->name = *name;
    }
  }

  /// Null for a kind of argument that a graph cannot hold.
  Value* find_value(const Tagged& argument) {
    if (const std::string* name = name_of(argument)) {
      const auto found = values_.find(*name);
      require(found != values_.end(), "the value '{}' is used before it is defined", *name);
      return found->second;
    }
    if (const std::optional<Datum> constant = constant_of(argument))
      return builder_.constant(*constant);
    const std::optional<Json::array_t> items = list_items(argument);
    if (!items) return nullptr;
    Value* list = builder_.list(values_of(*items));
    if (items->empty() && argument.tag == "as_floats") list->type = Type::list(Kind::kFloat);
    if (items->empty() && argument.tag == "as_tensors") list->type = Type::list(Type::tensor());
    return list;
  }

  Value* value(const Tagged& argument) {
    Value* found = find_value(argument);
    require<Unsupported>(found != nullptr, "an argument of the kind '{}' is not supported{}",
                         argument.tag, whereabouts(builder_.source));
    return found;
  }

  Values values_of(const Json::array_t& arguments) {
    return mapped(arguments, [&](const Json& argument) { return value(Tagged(argument)); });
  }

  Values items(const Tagged& list) {
    const std::optional<Json::array_t> found = list_items(list);
    if (!found) fail("it has '{}' where a list belongs", list.tag);
    return values_of(*found);
  }

  Values arguments_from(const Json& node, size_t first) {
    Values arguments;
    for (size_t index = first; index < node.at("inputs").size(); ++index)
      arguments.push_back(value(argument_at(node, index)));
    return arguments;
  }

  /// The arguments that can be read, of an operator that will not run.
  Values known_arguments(const Json& node) {
    Values arguments = mapped(items_of(node.at("inputs")), [&](const Json& given) {
      return find_value(Tagged(given.at("arg")));
    });
    std::erase(arguments, nullptr);
    return arguments;
  }

  const Json& graph_;
  GraphBuilder& builder_;
  int conditions_;  ///< How many conditions of loops this is within.
  std::unordered_map<std::string, Value*> values_;
};

}  // namespace

Values import_nodes(const Json& graph, const Values& inputs, GraphBuilder& builder) {
  return NodeReader(graph, builder, 0).import(inputs);
}

}  // namespace fuseline::pt2
