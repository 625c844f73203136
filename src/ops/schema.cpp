#include "ops/schema.h"

#include "fuseline/ir/parser.h"
#include "fuseline/support/ranges.h"
#include "ir/literal_parser.h"

namespace fuseline {
namespace {

Parameter parse_parameter_type(Scanner& scanner);

Type parse_base_type(Scanner& scanner) {
  std::vector<Type> parts;
  const auto parse_parts = [&] {
    const Scanner::Nested nested(scanner);
    scanner.sequence(")", [&] { parts.push_back(parse_parameter_type(scanner).type); });
  };
  if (scanner.accept("(")) {
    parse_parts();
    return Type::tuple(std::move(parts));
  }
  const std::string_view name = scanner.name("a type");
  if (name == "Dict" && scanner.accept("(")) {
    parse_parts();
    if (parts.size() != 2) scanner.fail_expecting("the types of a Dict's keys and values");
    return Type::dict(parts[0], parts[1]);
  }
  if (name == "Tensor") return Type::tensor();
  if (name == "ScalarType" || name == "Layout" || name == "MemoryFormat") return Type::Kind::kInt;
  if (name == "SymBool") return Type::Kind::kBool;
  for (const auto& [kind, word] : kSimpleTypes) {
    if (name == word) return kind;
  }
  return Type::other(std::string(name));
}

Parameter parse_parameter_type(Scanner& scanner) {
  Parameter parameter{.type = parse_base_type(scanner)};
  while (true) {
    if (scanner.accept("(")) {
      parameter.aliased = true;
      parameter.written |= contains(scanner.balanced(")"), '!');
      scanner.expect(")");
    } else if (scanner.accept("[")) {
      parameter.accepts_single = scanner.number().has_value();
      scanner.expect("]");
      parameter.type = Type::list(parameter.type);
    } else if (scanner.accept("?")) {
      parameter.type = Type::optional(parameter.type);
    } else {
      return parameter;
    }
  }
}

void parse_argument(Scanner& scanner, Schema& schema, bool& keyword_only) {
  if (scanner.accept("*")) {
    keyword_only = true;
    return;
  }
  if (scanner.accept("...")) {
    schema.variadic = true;
    return;
  }
  Parameter& argument = schema.arguments.emplace_back(parse_parameter_type(scanner));
  argument.name = scanner.name("an argument's name");
  argument.keyword_only = keyword_only;
  if (!scanner.accept("=")) return;
  argument.default_value = parse_literal(scanner, argument.type);
  if (!argument.default_value) scanner.fail_expecting("a default value");
}

void parse_result(Scanner& scanner, Schema& schema) {
  Parameter& result = schema.results.emplace_back(parse_parameter_type(scanner));
  if (!is_name_character(scanner.peek())) return;
  const size_t start = scanner.position();
  const std::string_view name = scanner.name("a result's name");
  if (scanner.peek() == ':') {
    scanner.rewind(start);  // It is the next schema's namespace.
  } else {
    result.name = name;
  }
}

Schema parse_schema(Scanner& scanner) {
  const size_t start = scanner.position();
  Schema schema;
  schema.name = scanner.name("a namespace");
  scanner.expect("::");
  const std::string_view name = scanner.name("an operator's name");
  const size_t dot = name.find('.');
  schema.name.append("::").append(name.substr(0, dot));
  if (dot != std::string_view::npos) schema.overload = name.substr(dot + 1);

  scanner.expect("(");
  bool keyword_only = false;
  scanner.sequence(")", [&] { parse_argument(scanner, schema, keyword_only); });
  scanner.expect("->");
  if (scanner.accept("...")) {
    schema.variadic_results = true;
  } else if (scanner.accept("(")) {
    scanner.sequence(")", [&] { parse_result(scanner, schema); });
  } else {
    parse_result(scanner, schema);
  }
  schema.text = scanner.since(start);
  schema.text.erase(schema.text.find_last_not_of(" \n") + 1);
  return schema;
}

}  // namespace

bool Schema::writes() const {
  return any_of(arguments, [](const Parameter& argument) { return argument.written; });
}

std::vector<Schema> parse_schemas(std::string_view text) {
  Scanner scanner(text, "a schema");
  std::vector<Schema> schemas;
  while (!scanner.at_end()) schemas.push_back(parse_schema(scanner));
  return schemas;
}

}  // namespace fuseline
