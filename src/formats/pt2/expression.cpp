#include "formats/pt2/expression.h"

#include <limits>

#include "fuseline/support/error.h"
#include "ir/scanner.h"

namespace fuseline::pt2 {
namespace {

struct Infix {
  std::string_view token;
  int precedence;
  std::string_view function;
};

constexpr int kNot = 3;
constexpr int kSign = 10;

/// A token stands before any that it starts with.
constexpr Infix kInfixes[] = {
    {"**", 11, "pow"},   {"*", 9, "mul"},    {"//", 9, "floordiv"}, {"/", 9, "truediv"},
    {"%", 9, "mod"},     {"+", 8, "add"},    {"-", 8, "sub"},       {"<<", 7, "lshift"},
    {">>", 7, "rshift"}, {"&", 6, "and_"},   {"|", 5, "or_"},       {"==", 4, "eq"},
    {"!=", 4, "ne"},     {"<=", 4, "le"},    {">=", 4, "ge"},       {"<", 4, "lt"},
    {">", 4, "gt"},      {"and", 2, "and_"}, {"or", 1, "or_"},
};

/// More terms than this are not written as a type, whose text has the same limit.
constexpr size_t kMostTerms = 32;

std::string quoted_text(Scanner& scanner) {
  if (scanner.peek() != '\'' && scanner.peek() != '"') scanner.fail_expecting("a string");
  return scanner.string();
}

/// The first argument of a call whose parenthesis is open. The others only describe it.
std::string first_argument(Scanner& scanner) {
  std::string name = quoted_text(scanner);
  scanner.balanced(")");
  scanner.expect(")");
  return name;
}

class ExpressionParser {
 public:
  ExpressionParser(std::string_view text, const Names& names, GraphBuilder& builder)
      : scanner_(text, "an expression of its sizes"), names_(names), builder_(builder) {}

  Value* whole() {
    Value* result = expression();
    if (!scanner_.at_end()) scanner_.fail_expecting("an operator");
    return result;
  }

 private:
  Value* expression() {
    const Scanner::Nested nested(scanner_);
    Value* value = operation(0);
    if (!scanner_.accept("if")) return value;
    Value* condition = operation(0);
    scanner_.expect("else");
    return call("sym_ite", {condition, value, expression()});
  }

  /// Goes on while the operators bind more tightly than `floor`.
  Value* operation(int floor) {
    const Scanner::Nested nested(scanner_);
    Value* left = operand();
    while (const Infix* infix = next_infix(floor)) {
      const int right_floor = infix->function == "pow" ? kSign : infix->precedence;
      left = call(infix->function, {left, operation(right_floor)});
    }
    return left;
  }

  const Infix* next_infix(int floor) {
    const size_t start = scanner_.position();
    for (const Infix& infix : kInfixes) {
      if (!scanner_.accept(infix.token)) continue;
      if (infix.precedence > floor) return &infix;
      break;
    }
    scanner_.rewind(start);
    return nullptr;
  }

  Value* operand() {
    if (scanner_.accept("not")) return call("not_", {operation(kNot)});
    if (scanner_.accept("-")) return call("neg", {operation(kSign)});
    if (const std::optional<Scalar> number = scanner_.number())
      return builder_.constant(is_floating(number->dtype()) ? Datum(number->real())
                                                            : Datum(number->integer()));
    if (scanner_.accept("(")) {
      Value* inner = expression();
      scanner_.expect(")");
      return inner;
    }
    if (scanner_.accept("True") || scanner_.accept("true")) return builder_.constant(true);
    if (scanner_.accept("False") || scanner_.accept("false")) return builder_.constant(false);
    if (scanner_.accept("math.inf"))
      return builder_.constant(std::numeric_limits<double>::infinity());
    if (scanner_.accept("L")) return measure();
    if (scanner_.accept("Symbol(")) return names_.symbol(first_argument(scanner_));

    const std::string_view name = scanner_.name("an operand");
    scanner_.expect("(");
    std::vector<Value*> operands;
    scanner_.sequence(")", [&] { operands.push_back(expression()); });
    return call(name.substr(name.rfind('.') + 1), operands);
  }

  /// An int among the inputs, or a size of a tensor there.
  Value* measure() {
    std::vector<std::string> keys;
    while (scanner_.peek() == '[' || scanner_.peek() == '.') {
      if (scanner_.accept("[")) {
        const std::optional<Scalar> index = scanner_.number();
        keys.push_back(index ? index->str() : quoted_text(scanner_));
        scanner_.expect("]");
        continue;
      }
      // Attributes come as one name, as in `.field.size`.
      std::string_view attributes = scanner_.name("an attribute");
      const bool asks_size = attributes.ends_with(".size") && scanner_.accept("()[");
      if (asks_size) attributes = attributes.substr(0, attributes.rfind('.'));
      while (!attributes.empty()) {
        const std::string_view first = attributes.substr(0, attributes.find('.', 1));
        keys.emplace_back(first.substr(1));
        attributes.remove_prefix(first.size());
      }
      if (!asks_size) continue;
      Value* dim = expression();
      scanner_.expect("]");
      return builder_.insert("aten::sym_size", {names_.input(keys), dim}, {Type::Kind::kInt})
          ->output();
    }
    return names_.input(keys);
  }

  Value* call(std::string_view function, const std::vector<Value*>& operands) {
    Value* result = builder_.number(function, operands);
    require<Unsupported>(result != nullptr,
                         "a condition on its sizes that uses {} cannot be checked", function);
    return result;
  }

  Scanner scanner_;
  const Names& names_;
  GraphBuilder& builder_;
};

std::optional<IntExpr> parse_linear(Scanner& scanner) {
  const Scanner::Nested nested(scanner);
  if (scanner.accept("Symbol(")) return IntExpr::symbol(first_argument(scanner));
  if (scanner.accept("Integer(")) {
    const std::optional<Scalar> number = scanner.number();
    if (!number || is_floating(number->dtype()) || !scanner.accept(")")) return std::nullopt;
    const bool is_modest = number->integer() >= -kMaxElements && number->integer() <= kMaxElements;
    return is_modest ? std::optional(number->integer()) : std::nullopt;
  }
  const bool is_sum = scanner.accept("Add(");
  if (!is_sum && !scanner.accept("Mul(")) return std::nullopt;
  IntExpr result = is_sum ? 0 : 1;
  do {
    const std::optional<IntExpr> part = parse_linear(scanner);
    if (!part || !(is_sum || part->is_constant() || result.is_constant())) return std::nullopt;
    result = is_sum ? result + *part : result * *part;
    if (result.terms().size() > kMostTerms) return std::nullopt;
  } while (scanner.accept(","));
  scanner.expect(")");
  return result;
}

}  // namespace

Value* import_expression(std::string_view text, const Names& names, GraphBuilder& builder) {
  return ExpressionParser(text, names, builder).whole();
}

std::optional<IntExpr> linear_size(std::string_view text) {
  Scanner scanner(text, "an expression of its sizes");
  return parse_linear(scanner);
}

}  // namespace fuseline::pt2
