#include "fuseline/inspect/dot.h"

#include <fmt/core.h>

#include <unordered_map>

#include "fuseline/support/ranges.h"
#include "ir/printer.h"

namespace fuseline {
namespace {

/// `text` as a DOT string. Graphviz gives a meaning to backslashes and to HTML's entities.
std::string label(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      quoted += {'\\', c};
    } else if (c == '&') {
      quoted += "&amp;";
    } else if (c == '\n') {
      quoted += "\\n";
    } else {
      quoted += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return quoted + '"';
}

/// Whether a value is short enough to be written where it is used.
bool is_inline(const Value* value) { return value->constant() && !value->type.holds_tensor(); }

std::string operand_text(const Value* value) {
  if (is_inline(value)) return literal_text(*value->constant());
  return value->name.empty() ? "_" : "%" + value->name;
}

std::string definition_text(const Value* value) {
  const bool typed = !value->type.is(Type::Kind::kUntyped);
  return typed ? operand_text(value) + " : " + value->type.str() : operand_text(value);
}

class Drawing {
 public:
  explicit Drawing(const Graph& graph) { draw_block(graph.body(), "  "); }

  /// The arrows come last: within a frame, an arrow would pull both its ends into that frame.
  std::string text() const { return "digraph {\n  node [shape=box];\n" + boxes_ + arrows_ + "}\n"; }

 private:
  size_t add_box(const std::string& indent, const std::string& text, std::string_view style = "") {
    boxes_ += fmt::format("{}n{} [label={}{}];\n", indent, box_count_, label(text), style);
    return box_count_++;
  }

  void add_arrows(const Node& user, size_t box) {
    for (const Value* input : user.inputs()) {
      if (!is_inline(input)) arrows_ += fmt::format("  n{} -> n{};\n", box_of_.at(input), box);
    }
  }

  void draw_node(const Node& node, const std::string& indent) {
    std::string text = node.kind;
    for (const Attribute& attribute : node.attributes)
      text += fmt::format("[{}={}]", attribute.name, attribute_text(attribute));
    text += "(" + join(node.inputs(), operand_text) + ")";
    for (const Value* output : node.outputs()) text += "\n" + definition_text(output);

    const size_t box = add_box(indent, text);
    add_arrows(node, box);
    for (const Value* output : node.outputs()) box_of_[output] = box;
    for (size_t index = 0; index < node.blocks().size(); ++index) {
      boxes_ += fmt::format("{0}subgraph cluster_{1}_{2} {{\n{0}  label=\"block{2}\";\n", indent,
                            box, index);
      const size_t end = draw_block(*node.blocks()[index], indent + "  ");
      boxes_ += indent + "}\n";
      arrows_ += fmt::format("  n{} -> n{} [style=dashed];\n", end, box);
    }
  }

  /// Returns the box of the block's outputs.
  size_t draw_block(const Block& block, const std::string& indent) {
    constexpr std::string_view kRounded = ", style=rounded";
    for (const Value* input : block.inputs())
      box_of_[input] = add_box(indent, definition_text(input), kRounded);
    for (const Node* node : block.nodes()) {
      if (node->kind != kConstant || !is_inline(node->output())) draw_node(*node, indent);
    }
    const size_t end =
        add_box(indent, "return (" + join(block.outputs(), operand_text) + ")", kRounded);
    add_arrows(*block.tail(), end);
    return end;
  }

  std::unordered_map<const Value*, size_t> box_of_;
  size_t box_count_ = 0;
  std::string boxes_;
  std::string arrows_;
};

}  // namespace

std::string to_dot(const Graph& graph) {
  graph.lint();
  return Drawing(graph).text();
}

}  // namespace fuseline
