#include "fuseline/ir/parser.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/literal_parser.h"
#include "support/scoped_table.h"

namespace fuseline {
namespace {

/// Names that count up, as printed ones do, get neighbouring hashes and so share cache lines.
uint32_t hash_name(std::string_view name) {
  uint32_t hash = 0;
  for (const char c : name) hash = hash * (is_digit(c) ? 11 : 0x01000193) + c;
  return hash;
}

class Parser {
 public:
  Parser(std::string_view text, const std::string& origin) : scanner_(text, origin) {}

  Graph parse_graph() {
    scanner_.expect("graph");
    parse_block(graph_.body(), "return");
    if (scanner_.accept("with")) {
      fail<Unsupported>(
          "the text has subgraphs ('with ... = graph'); print the graph before "
          "PyTorch's executor fuses it");
    }
    if (!scanner_.at_end()) scanner_.fail_expecting("the end of the text");
    // Text may hold names that are not valid UTF-8.
    for (Value* value : outside_ascii_) value->name = as_name(value->name);
    return std::move(graph_);
  }

 private:
  struct Definition {
    std::string_view name;
    size_t position;
    Type type;
  };

  std::string_view parse_value_name() {
    if (!scanner_.accept("%")) scanner_.fail_expecting("a value, as in %x");
    return scanner_.name("a value's name");
  }

  Definition parse_definition() {
    const size_t position = scanner_.position();
    const std::string_view name = parse_value_name();
    return {name, position, scanner_.accept(":") ? parse_type(scanner_) : Type()};
  }

  Value* find_value(std::string_view name, uint32_t hash) const {
    Value* const* found =
        visible_.find(hash, [&](const Value* value) { return value->name == name; });
    return found ? *found : nullptr;
  }

  void define(Node* node, const Definition& definition) {
    const uint32_t hash = hash_name(definition.name);
    if (find_value(definition.name, hash)) {
      scanner_.fail_at(definition.position, fmt::format("%{} is defined twice", definition.name));
    }
    Value* value = graph_.add_result(node, definition.type, std::string(definition.name));
    visible_.push(hash, value);
    if (any_of(definition.name, [](char c) { return c & 0x80; })) outside_ascii_.push_back(value);
  }

  void parse_inputs(Node* node) {
    scanner_.expect("(");
    scanner_.sequence(")", [&] {
      const size_t position = scanner_.position();
      const std::string_view name = parse_value_name();
      Value* value = find_value(name, hash_name(name));
      if (!value) scanner_.fail_at(position, fmt::format("%{} is not defined here", name));
      node->add_input(value);
    });
  }

  Attribute parse_attribute(const Type& constant_type) {
    Attribute attribute{std::string(scanner_.name("an attribute")), Datum()};
    scanner_.expect("=");
    const size_t start = scanner_.position();
    if (scanner_.accept("size(")) {
      attribute.value = parse_size(scanner_);
      scanner_.expect(")");
      return attribute;
    }

    const Type type = attribute.name == "value" ? constant_type : Type();
    std::optional<Datum> value = parse_literal(scanner_, type);
    if (value && (scanner_.peek() == ',' || scanner_.peek() == ']')) {
      attribute.value = *std::move(value);
      return attribute;
    }
    if (type.kind() >= Type::Kind::kInt && type.kind() <= Type::Kind::kDevice) {
      scanner_.fail_at(value ? scanner_.position() : start,
                       value ? "expected ']'" : "expected a constant of type " + type.str());
    }
    scanner_.rewind(start);
    attribute.value = Verbatim{std::string(scanner_.balanced(",]"))};
    if (scanner_.since(start).empty()) scanner_.fail_expecting("the attribute's value");
    return attribute;
  }

  std::string parse_kind() {
    std::string kind(scanner_.name("an operator, as in aten::add"));
    scanner_.expect("::");
    return kind.append("::").append(scanner_.name("an operator's name"));
  }

  void parse_node(Block& block) {
    const int line = scanner_.line();
    std::vector<Definition> results;
    if (scanner_.peek() == '%') {
      scanner_.sequence("=", [&] { results.push_back(parse_definition()); });
    } else {
      scanner_.expect("=");
    }

    Node* node = block.append(graph_.create(parse_kind()));
    const bool is_constant = node->kind == kConstant && results.size() == 1;
    if (scanner_.accept("[")) {
      const Type type = is_constant ? results[0].type : Type();
      scanner_.sequence("]", [&] { node->attributes.push_back(parse_attribute(type)); });
    }
    parse_inputs(node);
    node->source.line = line;
    node->source.scope = scanner_.rest_of_line(", scope:", "#\r\n");
    node->source.mark = scanner_.rest_of_line("#", "\r\n");

    while (scanner_.peek() == 'b') {
      scanner_.expect(fmt::format("block{}", node->blocks().size()));
      parse_block(*graph_.add_block(node), "->");
    }
    for (const Definition& result : results) define(node, result);

    if (is_constant && results[0].type.is(Type::Kind::kUntyped) && node->output()->constant()) {
      node->output()->type = Type::of(*node->output()->constant());
    }
  }

  void parse_block(Block& block, std::string_view terminator) {
    const Scanner::Nested nested(scanner_);
    const size_t outer_names = visible_.size();
    scanner_.expect("(");
    scanner_.sequence(")", [&] { define(block.head(), parse_definition()); });
    scanner_.expect(":");

    while (scanner_.peek() == '%' || scanner_.peek() == '=') parse_node(block);
    block.tail()->source.line = scanner_.line();
    if (!scanner_.accept(terminator)) {
      scanner_.fail_expecting(fmt::format("a node or '{}'", terminator));
    }
    parse_inputs(block.tail());

    if (block.owner()) visible_.truncate(outer_names);
  }

  Scanner scanner_;
  Graph graph_;
  ScopedTable<Value*> visible_;
  std::vector<Value*> outside_ascii_;
};

}  // namespace

Graph parse(std::string_view text, const std::string& origin) {
  Graph graph = Parser(text, origin).parse_graph();
  graph.lint();
  return graph;
}

}  // namespace fuseline
