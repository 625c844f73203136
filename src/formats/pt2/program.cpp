// An exported graph takes its weights as inputs. After `run_decompositions` it also writes nothing,
// but returns the new values of what it changes. Its signature says which is which.

#include "formats/pt2/program.h"

#include <map>
#include <set>

#include "formats/pt2/calling.h"
#include "formats/pt2/default_dtype.h"
#include "formats/pt2/nodes.h"
#include "formats/pt2/schema.h"
#include "formats/pt2/sizes.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/scanner.h"
#include "ops/operator.h"
#include "passes/alias_analysis.h"

namespace fuseline::pt2 {
namespace {

using Values = std::vector<Value*>;

/// Null for what the graph takes or computes, else the constant.
Json leaf_of(const Json& argument) {
  const Tagged tagged(argument);
  if (name_of(tagged)) return nullptr;
  const std::optional<Datum> constant = constant_of(tagged);
  require<Unsupported>(constant && !tagged.value.is_structured(),
                       "an argument or a result of the kind '{}' is not supported", tagged.tag);
  return argument;
}

class ProgramImporter {
 public:
  ProgramImporter(const Json& program, ArchiveWeights& weights)
      : program_(program),
        module_(program.at("graph_module")),
        graph_(module_.at("graph")),
        input_specs_(items_of(module_.at("signature").at("input_specs"))),
        output_specs_(items_of(module_.at("signature").at("output_specs"))),
        weights_(weights) {
    builder_.origin = "exported";
  }

  Model import() {
    require(input_specs_.size() == items_of(graph_.at("inputs")).size() &&
                output_specs_.size() == items_of(graph_.at("outputs")).size(),
            "its signature and its graph do not match");
    const Calling calling = read_calling();
    const Values inputs = add_inputs(calling.input_paths());
    add_outputs(import_nodes(graph_, inputs, builder_));
    if (contains(program_.value("verifiers", Json::array()), "ATEN")) loosen_views();
    restore_default_dtype(builder_.graph);
    bind_weights();
    builder_.graph.lint();
    check_state();
    return {std::move(builder_.graph), calling.text()};
  }

 private:
  static bool is_argument(const Tagged& spec) {
    return spec.tag == "user_input" || spec.tag == "constant_input";
  }
  static bool is_result(const Tagged& spec) {
    return spec.tag == "user_output" || spec.tag == "loss_output";
  }

  Calling read_calling() const {
    const auto leaves = [&](const Json::array_t& specs, const char* field, auto is_leaf) {
      Json::array_t found;
      for (size_t index = 0; index < specs.size(); ++index) {
        if (is_leaf(Tagged(specs[index]))) found.push_back(leaf_of(graph_.at(field)[index]));
      }
      return found;
    };
    return {module_, leaves(input_specs_, "inputs", is_argument),
            leaves(output_specs_, "outputs", is_result)};
  }

  Values add_inputs(const std::vector<std::string>& paths) {
    std::vector<UserInput> arguments;
    Values inputs(input_specs_.size());
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!is_argument(Tagged(input_specs_[index]))) continue;
      arguments.push_back(
          add_argument(Tagged(graph_.at("inputs")[index]), paths[arguments.size()]));
      inputs[index] = arguments.back().value;
    }
    declare_sizes(program_, arguments, builder_);
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!inputs[index]) inputs[index] = add_weight(Tagged(input_specs_[index]));
    }
    return inputs;
  }

  UserInput add_argument(const Tagged& argument, const std::string& path) {
    const std::string* placeholder = name_of(argument);
    if (!placeholder) return {path, builder_.constant(constant_of(argument).value())};

    std::string name = path;
    std::ranges::replace(name, kKeySeparator, '.');
    std::ranges::replace_if(name, [](char c) { return !is_name_character(c) && !(c & 0x80); }, '_');
    while (!input_names_.insert(name).second) name += fmt::format(".{}", input_names_.size());
    if (argument.tag == "as_sym_int") {
      return {path,
              builder_.graph.add_input(Type::Kind::kInt, name),
              {graph_.at("sym_int_values").at(*placeholder)}};
    }
    require<Unsupported>(argument.tag == "as_tensor",
                         "the input {} is of the unsupported kind '{}'", name, argument.tag);
    const Json& meta = graph_.at("tensor_values").at(*placeholder);
    Value* input = builder_.graph.add_input(Type::tensor(tensor_type(meta)), name);
    return {path, tensor_inputs_[*placeholder] = input, items_of(meta.at("sizes"))};
  }

  /// Its elements are read later, if it is used.
  Value* add_weight(const Tagged& spec) {
    require<Unsupported>(
        spec.tag == "parameter" || spec.tag == "buffer" || spec.tag == "tensor_constant",
        "the program takes a {}, as for an operator with side effects, which is not supported",
        spec.tag);
    const std::string& name = text_of(spec.value.at(spec.tag + "_name"));
    const Json& meta = graph_.at("tensor_values").at(text_of(spec.value.at("arg").at("name")));
    Value*& value = stored_[name];
    require(value == nullptr, "the weight '{}' is listed twice", name);
    value = builder_.insert(kConstant, {}, {Type::tensor(tensor_type(meta))})->output();
    value->name = name;
    return value;
  }

  Value* written_by(const Tagged& spec) const {
    constexpr std::string_view kEnding = "_mutation";
    require<Unsupported>(spec.tag.ends_with(kEnding), "an output of the kind '{}' is not supported",
                         spec.tag);
    const std::string kind = spec.tag.substr(0, spec.tag.size() - kEnding.size());
    const std::string& name = text_of(spec.value.at(kind + "_name"));
    const auto& candidates = kind == "user_input" ? tensor_inputs_ : stored_;
    require(candidates.contains(name), "it writes '{}', which it does not take", name);
    return candidates.at(name);
  }

  /// The values that may share memory with one of `targets`.
  std::set<const Value*> views_of(std::set<const Value*> targets) const {
    for (const Node* node : builder_.graph.nodes()) {
      const Operator* op = node->kind == kConstant ? nullptr : find_operator(*node);
      const bool may_alias =
          !op || op->has(kMayAlias) || any_of(op->schema.results, std::mem_fn(&Parameter::aliased));
      if (may_alias && any_of(node->inputs(), [&](Value* x) { return targets.contains(x); }))
        targets.insert(node->outputs().begin(), node->outputs().end());
    }
    return targets;
  }

  void add_outputs(Values outputs) {
    Values targets(outputs.size());
    for (size_t index = 0; index < outputs.size(); ++index) {
      const Tagged spec(output_specs_[index]);
      if (!is_result(spec)) targets[index] = written_by(spec);
    }

    // Every output is of the time before the writes, so one that a write could change is copied.
    const std::set<const Value*> endangered = views_of({targets.begin(), targets.end()});
    std::map<Value*, Value*> copies;
    for (Value*& output : outputs) {
      if (!endangered.contains(output) || !output->type.is(Type::Kind::kTensor)) continue;
      Value*& copy = copies[output];
      if (!copy) copy = builder_.insert("aten::clone", {output}, {Type::tensor()})->output();
      output = copy;
    }

    // Eager code that returns an input after writing it returns that very tensor.
    std::map<Value*, Value*> written_inputs;
    for (size_t index = 0; index < outputs.size(); ++index) {
      Value* target = targets[index];
      if (!target) continue;
      Node* write = builder_.insert("aten::copy_", {target, outputs[index]}, {target->type});
      if (target->node()->kind != kConstant) written_inputs[outputs[index]] = write->output();
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      if (targets[index] || !name_of(Tagged(graph_.at("outputs")[index]))) continue;
      const auto found = written_inputs.find(outputs[index]);
      builder_.graph.add_output(found == written_inputs.end() ? outputs[index] : found->second);
    }
  }

  /// Decomposition turns a reshape into a view if the example's strides allow it. Such a graph
  /// writes nothing, so turning it back only admits inputs with other strides.
  void loosen_views() const {
    for (Node* node : builder_.graph.body().all_nodes()) {
      if (node->kind == "aten::view" && node->attributes.empty() &&
          node->inputs().back()->type.is(Type::Kind::kList))
        node->kind = "aten::reshape";
    }
  }

  void bind_weights() {
    std::map<std::shared_ptr<void>, Value*, std::owner_less<>> bound;
    for (Node* node : builder_.graph.nodes()) {
      if (node->kind != kConstant || !node->output()->type.is(Type::Kind::kTensor)) continue;
      Value* value = node->output();
      if (!value->uses().empty()) {
        const Tensor tensor = weights_.find(value->name);
        const std::optional<Layout> layout = value->type.details().layout();
        require(value->type.details().dtype() == tensor.dtype() && layout &&
                    layout->sizes == Layout::of(tensor).sizes,
                "the weight '{}' is stored as {}, but is {} in the graph", value->name,
                tensor.str(), value->type.str());
        const auto [first, is_new] = bound.try_emplace(tensor.owner(), value);
        if (is_new) {
          value->type = Type::of(tensor);
          node->attributes.push_back({"value", Datum(tensor)});
          if (!tensor.sizes().empty()) node->attributes.push_back({"weight", Datum(value->name)});
          continue;
        }
        value->replace_all_uses_with(first->second);
      }
      stored_.erase(value->name);
      node->erase();
    }
  }

  /// A program has a copy of its own of each weight that it writes.
  void check_state() const {
    const std::set<const void*> overlapping = weights_.overlapping();
    if (overlapping.empty()) return;
    const AliasAnalysis aliases(builder_.graph);
    for (const auto& [name, value] : stored_) {
      const void* start = value->constant()->as<Tensor>().address();
      require<Unsupported>(!overlapping.contains(start) || !aliases.may_be_written(value),
                           "{} is written, and shares its memory with another weight", name);
    }
  }

  const Json& program_;
  const Json& module_;
  const Json& graph_;
  const Json::array_t& input_specs_;
  const Json::array_t& output_specs_;
  ArchiveWeights& weights_;
  GraphBuilder builder_;
  std::map<std::string, Value*> stored_;         ///< By the weights' names.
  std::map<std::string, Value*> tensor_inputs_;  ///< By the placeholders' names.
  std::set<std::string> input_names_;
};

}  // namespace

Model import_program(const Json& program, ArchiveWeights& weights) {
  return ProgramImporter(program, weights).import();
}

}  // namespace fuseline::pt2
