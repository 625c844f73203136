#include "formats/onnx/importer.h"

#include "formats/onnx/signature.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

/// Graphs and calls may lie this deep within each other. A node may add blocks of its own.
constexpr int kMostDepth = 64;

/// Functions that call each other may grow to this much text, and this many times the file's size.
constexpr uint64_t kFreeExpansionBytes = 256 << 20;
constexpr uint64_t kMostExpansion = 100;
constexpr uint64_t kLeastNodeBytes = 256;

/// Each node that is added gets a copy of its source's name.
constexpr size_t kMostSourceBytes = 256;

bool is_own_domain(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

std::optional<int64_t> version_among(const std::vector<Message>& operator_sets) {
  for (const Message& set : operator_sets) {
    if (!is_own_domain(set.text(operator_set_field::kDomain))) continue;
    const int64_t version = set.integer(operator_set_field::kVersion).value_or(0);
    require<Unsupported>(version <= kNewestVersion,
                         "its operator set is {}, and this Fuseline knows those up to {}", version,
                         kNewestVersion);
    return version;
  }
  return std::nullopt;
}

std::string shortened(std::string_view text) {
  std::string result(text.substr(0, kMostSourceBytes));
  std::ranges::replace_if(result, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return result;
}

/// PyTorch names a node for its module, as in `/encoder/layer.0/MatMul`.
Source source_of_node(const Message& node) {
  const std::string name = shortened(node.text(node_field::kName));
  const size_t last = name.rfind('/');
  std::string module = name.starts_with('/') && last > 0 ? name.substr(1, last - 1) : "";
  std::ranges::replace(module, '/', '.');
  const std::string type = shortened(node.text(node_field::kOperator));
  return {name.empty() ? type : fmt::format("{} '{}'", type, name), module};
}

Attributes attributes_of(const Message& node, const Attributes& of_call) {
  Attributes attributes;
  for (const Message& attribute : node.messages(node_field::kAttributes)) {
    const std::string_view name = attribute.text(attribute_field::kName);
    const std::string_view reference = attribute.text(attribute_field::kReference);
    if (reference.empty()) {
      attributes[name] = attribute;
    } else if (const auto given = of_call.find(reference); given != of_call.end()) {
      // Its names would mean those of the caller.
      require<Unsupported>(!given->second.message(attribute_field::kGraph),
                           "a graph cannot be passed to a function");
      attributes[name] = given->second;
    }
  }
  return attributes;
}

}  // namespace

Importer::Importer(const Message& model, TensorReader& tensors) : model_(model), tensors_(tensors) {
  for (const Message& function : model.messages(model_field::kFunctions)) {
    functions_[{function.text(function_field::kDomain), function.text(function_field::kName),
                function.text(function_field::kOverload)}] = function;
  }
}

Terms Importer::import_main(const Message& graph, const Terms& inputs) {
  const std::vector<Message> sets = model_.messages(model_field::kOperatorSets);
  require(!sets.empty(), "it is cut short, or names no operator set");
  return import_graph(graph, inputs, {version_among(sets).value_or(0)}, nullptr);
}

void Importer::spend(size_t bytes) {
  spent_bytes_ += std::max<uint64_t>(bytes, kLeastNodeBytes);
  require(spent_bytes_ <= kFreeExpansionBytes + kMostExpansion * model_.size(),
          "its functions expand to over {} times its size", kMostExpansion);
}

Terms Importer::import_graph(const Message& graph, const Terms& inputs, const Frame& frame,
                             Scope* outer) {
  require<Unsupported>(graph.messages(graph_field::kSparseInitializers).empty(),
                       "sparse initialisers are not supported");
  Scope scope{frame, outer};
  for (const Message& tensor : graph.messages(graph_field::kInitializers))
    scope.unread_weights[tensor.text(tensor_field::kName)] = tensor;
  for (const int field : {graph_field::kValueInfo, graph_field::kOutputs}) {
    for (const Message& declaration : graph.messages(field))
      scope.declarations[declaration.text(value_field::kName)] = declaration;
  }

  const std::vector<Message> parameters = true_inputs(graph);
  require(parameters.size() == inputs.size(), "its graph has {} inputs, and gets {}",
          parameters.size(), inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    const std::string_view name = parameters[index].text(value_field::kName);
    require(scope.values.emplace(name, inputs[index]).second, "two inputs have the name '{}'",
            name);
  }
  import_nodes(graph.messages(graph_field::kNodes), scope);
  return mapped(graph.messages(graph_field::kOutputs), [&](const Message& output) {
    return look_up(output.text(value_field::kName), scope);
  });
}

Terms Importer::import_function(const Message& function, const Terms& inputs, Attributes attributes,
                                const Frame& caller) {
  spend(function.size());
  for (const Message& attribute : function.messages(function_field::kDefaultAttributes))
    attributes.try_emplace(attribute.text(attribute_field::kName), attribute);
  const std::optional<int64_t> version =
      version_among(function.messages(function_field::kOperatorSets));
  const Frame frame{version.value_or(caller.version), std::move(attributes)};

  Scope scope{frame};
  const std::vector<std::string_view> parameters = function.texts(function_field::kInputs);
  require(inputs.size() <= parameters.size(), "it has too many inputs");
  for (size_t index = 0; index < parameters.size(); ++index)
    scope.values[parameters[index]] = index < inputs.size() ? inputs[index] : Term();
  import_nodes(function.messages(function_field::kNodes), scope);
  return mapped(function.texts(function_field::kOutputs),
                [&](std::string_view name) { return look_up(name, scope); });
}

const Message* Importer::function_for(const Message& node) const {
  const auto found =
      functions_.find({node.text(node_field::kDomain), node.text(node_field::kOperator),
                       node.text(node_field::kOverload)});
  return found == functions_.end() ? nullptr : &found->second;
}

void Importer::require_translations(const std::vector<Message>& nodes) const {
  constexpr size_t kMostNamed = 50;
  std::set<std::string> missing;
  for (const Message& node : nodes) {
    const std::string_view domain = node.text(node_field::kDomain);
    const std::string_view type = node.text(node_field::kOperator);
    if (function_for(node) || (is_own_domain(domain) && Translations::has(type))) continue;
    if (missing.size() < kMostNamed)
      missing.insert(shortened(is_own_domain(domain) ? type : fmt::format("{}.{}", domain, type)));
  }
  require<Unsupported>(missing.empty(), "unsupported ONNX operator{}: {}",
                       missing.size() > 1 ? "s" : "", join(missing, std::identity()));
}

void Importer::import_nodes(const std::vector<Message>& nodes, Scope& scope) {
  require(++depth_ <= kMostDepth, "its graphs and calls nest more than {} deep", kMostDepth);
  require_translations(nodes);
  Source& source = NodeEmitter::current().builder.source;
  const Source around = source;
  for (const Message& node : nodes) {
    spend(node.size());
    source = source_of_node(node);
    try {
      import_node(node, scope);
    } catch (Error& error) {
      error.add_context(source_of_node(node).mark + ": ");
      throw;
    }
  }
  source = around;
  --depth_;
}

void Importer::import_node(const Message& node, Scope& scope) {
  Terms inputs = mapped(node.texts(node_field::kInputs), [&](std::string_view name) {
    return name.empty() ? Term() : look_up(name, scope);
  });
  const std::vector<std::string_view> outputs = node.texts(node_field::kOutputs);
  Attributes attributes = attributes_of(node, scope.frame.attributes);
  for (const auto& [name, attribute] : attributes) spend(attribute.size());

  const auto declared = [&](std::string_view name) {
    const auto found = scope.declarations.find(name);
    return found == scope.declarations.end() ? Facts() : declared_facts(found->second);
  };

  Terms results;
  if (const Message* function = function_for(node)) {
    results = import_function(*function, inputs, std::move(attributes), scope.frame);
  } else {
    require<Unsupported>(scope.frame.version >= kOldestVersion,
                         "its operator set is {}, and Fuseline reads those from {} on",
                         scope.frame.version, kOldestVersion);
    const auto import_inner = [&](const Message& graph, const Terms& operands) {
      return import_graph(graph, operands, scope.frame, &scope);
    };
    Operation operation(
        std::move(inputs), outputs, std::move(attributes), scope.frame.version,
        {import_inner, [&](const Message& x) { return tensors_.read(x); }, declared});
    results = Translations::translate(node.text(node_field::kOperator), operation);
  }

  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index].empty()) continue;
    require<Unsupported>(index < results.size(), "its output {} is not supported", index);
    const Term& result = results[index];
    scope.values[outputs[index]] =
        result.is_tensor() ? result.knowing(declared(outputs[index])) : result;
  }
}

Term Importer::look_up(std::string_view name, Scope& scope) {
  if (const auto found = scope.values.find(name); found != scope.values.end()) return found->second;
  const auto unread = scope.unread_weights.find(name);
  if (unread == scope.unread_weights.end()) {
    require(scope.outer != nullptr, "the value '{}' is used before it is made", shortened(name));
    return look_up(name, *scope.outer);
  }
  try {
    Term weight = tensors_.read(unread->second);
    weight.value = NodeEmitter::current().builder.weight(*weight.tensor(), shortened(name));
    return scope.values[name] = weight;
  } catch (Error& error) {
    error.add_context(fmt::format("the weight '{}': ", shortened(name)));
    throw;
  }
}

}  // namespace fuseline::onnx
