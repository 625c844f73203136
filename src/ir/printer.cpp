#include "ir/printer.h"

#include <fmt/core.h>

#include <unordered_set>

#include "fuseline/support/ranges.h"
#include "ir/scanner.h"

namespace fuseline {
namespace {

std::string tensor_text(const Tensor& tensor) {
  if (tensor.numel() > kSmallTensor) return "<Tensor>";
  const std::string values =
      join(tensor.values(), [](const Scalar& item) { return item.str(); }, " ");
  if (tensor.sizes().empty()) return "{" + values + "}";
  return fmt::format("{} [ CPU{}Type{{{}}} ]", values, info(tensor.dtype()).ir_name,
                     join(tensor.sizes(), [](int64_t size) { return std::to_string(size); }, ","));
}

/// Text that must stay within one comment or scope.
std::string one_line(std::string text, std::string_view banned) {
  std::replace_if(text.begin(), text.end(), [&](char c) { return contains(banned, c); }, ' ');
  return text;
}

class Printer {
 public:
  explicit Printer(const Graph& graph) : names_(graph.value_count()) {
    std::vector<const Value*> values(graph.inputs().begin(), graph.inputs().end());
    for (const Node* node : graph.body().all_nodes()) {
      append(values, node->outputs());
      for (const Block* block : node->blocks()) append(values, block->inputs());
    }
    choose_names(values);

    text_ = "graph(" + definitions(graph.inputs(), ",\n      ") + "):\n";
    print_nodes(graph.body(), "  ");
    text_ += "  return (" + references(graph.outputs()) + ")\n";
  }

  std::string take() { return std::move(text_); }

 private:
  /// A name goes to the first value that asks for it. The others get a number.
  void choose_names(const std::vector<const Value*>& values) {
    std::unordered_set<std::string> taken(values.size());
    const auto stem = [](const Value* value) { return as_name(value->name); };
    for (const Value* value : values) {
      if (!value->name.empty() && taken.insert(stem(value)).second)
        names_[value->id()] = stem(value);
    }
    size_t next = 0;
    for (const Value* value : values) {
      while (names_[value->id()].empty()) {
        const bool named = !value->name.empty() && !is_digit(value->name[0]);
        std::string name = (named ? stem(value) + "." : "") + std::to_string(next++);
        if (taken.insert(name).second) names_[value->id()] = std::move(name);
      }
    }
  }

  std::string reference(const Value* value) const {
    const bool defined = value->id() < names_.size() && !names_[value->id()].empty();
    return defined ? "%" + names_[value->id()] : "%<undefined>";
  }

  std::string references(const std::vector<Value*>& values) const {
    return join(values, [&](const Value* value) { return reference(value); });
  }

  std::string definitions(const std::vector<Value*>& values, std::string_view separator) const {
    const auto definition = [&](const Value* value) {
      const bool typed = !value->type.is(Type::Kind::kUntyped);
      return typed ? reference(value) + " : " + value->type.str() : reference(value);
    };
    return join(values, definition, separator);
  }

  void print_attributes(const Node& node) {
    std::vector<std::string> fields;
    for (const Attribute& attribute : node.attributes) {
      // A named weight's elements are stored beside the text.
      if (attribute.name == "value" && node.find_attribute("weight")) continue;
      fields.push_back(attribute.name + "=" + attribute_text(attribute));
    }
    if (!fields.empty()) text_ += "[" + join(fields, std::identity()) + "]";
  }

  void print_nodes(const Block& block, const std::string& indent) {
    for (const Node* node : block.nodes()) {
      text_ += indent + definitions(node->outputs(), ", ") + " = " + node->kind;
      print_attributes(*node);
      text_ += "(" + references(node->inputs()) + ")";
      if (!node->source.scope.empty()) text_ += ", scope: " + one_line(node->source.scope, "\r\n#");
      if (!node->source.mark.empty()) text_ += " # " + one_line(node->source.mark, "\r\n");
      text_ += '\n';

      for (size_t index = 0; index < node->blocks().size(); ++index) {
        const Block& inner = *node->blocks()[index];
        text_ +=
            fmt::format("{}  block{}({}):\n", indent, index, definitions(inner.inputs(), ", "));
        print_nodes(inner, indent + "    ");
        text_ += indent + "    -> (" + references(inner.outputs()) + ")\n";
      }
    }
  }

  std::vector<std::string> names_;
  std::string text_;
};

}  // namespace

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (const size_t escape = kEscaped.find(c); escape != std::string_view::npos) {
      quoted += {'\\', kEscapeLetters[escape]};
    } else if (static_cast<unsigned char>(c) < ' ') {
      quoted += fmt::format("\\{:03o}", static_cast<int>(c));
    } else {
      quoted += c;
    }
  }
  return quoted + '"';
}

std::string literal_text(const Datum& datum) {
  if (datum.is<bool>()) return datum.as<bool>() ? "True" : "False";
  if (datum.is<int64_t>()) return std::to_string(datum.as<int64_t>());
  if (datum.is<double>()) return Scalar(datum.as<double>()).str();
  if (datum.is<Complex>()) return Scalar(datum.as<Complex>()).str();
  if (datum.is<std::string>()) return quote(datum.as<std::string>());
  if (datum.is<Device>()) return quote(datum.as<Device>().name);
  if (datum.is<Tensor>()) return tensor_text(datum.as<Tensor>());
  if (datum.is<None>()) return "None";
  if (datum.is<Opaque>()) return "<Opaque>";
  if (datum.is<Dict>()) {
    const auto entry = [](const Datum& pair) { return join(*pair.items(), literal_text, ": "); };
    return "{" + join(*datum.items(), entry) + "}";
  }
  const std::string items = join(*datum.items(), literal_text);
  if (datum.is<List>()) return "[" + items + "]";
  return "(" + items + (datum.items()->size() == 1 ? ",)" : ")");
}

std::string attribute_text(const Attribute& attribute) {
  if (const auto* verbatim = std::get_if<Verbatim>(&attribute.value)) return verbatim->text;
  if (const auto* size = std::get_if<IntExpr>(&attribute.value)) return "size(" + size->str() + ")";
  const auto& datum = std::get<Datum>(attribute.value);
  if (datum.is<bool>()) return datum.as<bool>() ? "1" : "0";
  return literal_text(datum);
}

std::string Graph::str() const { return Printer(*this).take(); }

}  // namespace fuseline
