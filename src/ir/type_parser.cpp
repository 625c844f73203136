#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/literal_parser.h"

namespace fuseline {
namespace {

/// Multiplying sums out takes exponential space, so the terms of a size are limited.
constexpr size_t kMaxSizeTerms = 64;

IntExpr parse_factor(Scanner& scanner) {
  const Scanner::Nested nested(scanner);
  const size_t start = scanner.position();
  if (const std::optional<Scalar> number = scanner.number()) {
    if (is_floating(number->dtype())) scanner.fail_at(start, "a size must be a whole number");
    return number->integer();
  }
  if (scanner.accept("-")) return -parse_factor(scanner);

  const std::string name(scanner.peek() == '(' ? "" : scanner.name("a size"));
  if (!scanner.accept("(")) return IntExpr::symbol(name);
  Shape operands;
  scanner.sequence(")", [&] { operands.push_back(parse_size(scanner)); });

  if (operands.size() == 1 && name.empty()) return operands[0];
  if (operands.size() == 1 && name == "SS") return IntExpr::symbol("SS(" + operands[0].str() + ")");
  if (operands.size() == 2 && name == "min") return min(operands[0], operands[1]);
  if (operands.size() == 2 && (name == "div" || name == "mod")) {
    if (operands[1].range().low < 1) scanner.fail_at(start, "a divisor must be positive");
    return name == "div" ? floor_div(operands[0], operands[1])
                         : floor_mod(operands[0], operands[1]);
  }
  scanner.fail_at(start, "expected a size");
}

IntExpr checked(Scanner& scanner, IntExpr size) {
  size_t atoms = 0;
  size.for_each_atom([&](const AtomPtr&) { ++atoms; });
  if (atoms > kMaxSizeTerms) scanner.fail_at(scanner.position(), "this size has too many terms");
  return size;
}

IntExpr parse_product(Scanner& scanner) {
  IntExpr result = parse_factor(scanner);
  while (scanner.accept("*")) result = checked(scanner, result * parse_factor(scanner));
  return result;
}

std::optional<IntExpr> parse_dimension(Scanner& scanner) {
  if (scanner.accept("*")) return std::nullopt;
  return parse_size(scanner);
}

void parse_tensor_field(Scanner& scanner, TensorType& type, PartialShape& sizes) {
  const size_t start = scanner.position();
  const auto is_field = [&](std::string_view name) {
    if (scanner.accept(name) && scanner.accept("=")) return true;
    scanner.rewind(start);
    return false;
  };

  if (is_field("strides")) {
    scanner.expect("[");
    PartialShape& strides = type.strides.emplace();
    scanner.sequence("]", [&] { strides.push_back(parse_dimension(scanner)); });
    if (strides.size() != sizes.size()) {
      scanner.fail_at(start, fmt::format("{} strides for {} sizes", strides.size(), sizes.size()));
    }
  } else if (is_field("requires_grad")) {
    type.requires_grad = scanner.accept("1");
    if (!*type.requires_grad) scanner.expect("0");
  } else if (is_field("device")) {
    type.device = scanner.name("a device");
    if (scanner.accept(":")) type.device += ":" + std::string(scanner.name("a device's index"));
  } else {
    if (type.strides) scanner.fail_at(start, "sizes must come before the strides");
    const std::optional<IntExpr>& size = sizes.emplace_back(parse_dimension(scanner));
    if (size && size->range().high < 0) scanner.fail_at(start, "a size cannot be negative");
    if (sizes.size() > kMaxRank) scanner.fail_at(start, "a tensor has too many dimensions");
  }
}

/// `Float(2, 3)` has a rank, and `FloatTensor` has none. `Tensor` may have either.
Type parse_tensor(Scanner& scanner, std::string_view name) {
  constexpr std::string_view kSuffix = "Tensor";
  const bool ranked = !name.ends_with(kSuffix);
  TensorType type{.dtype_name =
                      std::string(name.substr(0, name.size() - (ranked ? 0 : kSuffix.size())))};
  const size_t start = scanner.position();
  PartialShape sizes;
  if (scanner.accept("(")) scanner.sequence(")", [&] { parse_tensor_field(scanner, type, sizes); });
  if (!ranked && !type.dtype_name.empty() && !sizes.empty())
    scanner.fail_at(start, "sizes follow the name of a dtype, as in Float(2, 3)");
  if (ranked || !sizes.empty()) type.sizes = std::move(sizes);
  scanner.accept("[Undefined]");
  return Type::tensor(std::move(type));
}

std::vector<Type> parse_elements(Scanner& scanner, bool named) {
  std::vector<Type> elements;
  scanner.sequence(")", [&] {
    if (named) {
      scanner.name("a field");
      scanner.expect(":");
    }
    elements.push_back(parse_type(scanner));
  });
  return elements;
}

Type parse_plain_type(Scanner& scanner) {
  constexpr std::string_view kContainers[] = {"Union", "Future", "RRef", "Await"};
  if (scanner.accept("(")) return Type::tuple(parse_elements(scanner, false));

  const size_t start = scanner.position();
  const std::string_view name = scanner.name("a type");
  if (name == "Tensor") return parse_tensor(scanner, name);
  for (const auto& [kind, word] : kSimpleTypes) {
    if (name == word) return kind;
  }
  if (name == "NamedTuple" && scanner.accept("("))
    return Type::tuple(parse_elements(scanner, true));
  if (name == "Dict" && scanner.accept("(")) {
    const std::vector<Type> parts = parse_elements(scanner, false);
    if (parts.size() != 2) scanner.fail_at(start, "a Dict has a type of keys and one of values");
    return Type::dict(parts[0], parts[1]);
  }
  if (contains(kContainers, name) && scanner.accept("(")) {
    return Type::other(std::string(name), parse_elements(scanner, false));
  }
  const bool is_class = name.find('.') != std::string_view::npos;
  if (!is_class && (name.ends_with("Tensor") || scanner.peek() == '(')) {
    return parse_tensor(scanner, name);
  }
  if (scanner.accept("<")) {
    scanner.balanced(">");
    scanner.expect(">");
    return Type::other(std::string(scanner.since(start)));
  }
  return Type::other(std::string(name));
}

/// Each `[]` and `?` is a level of nesting, so this recurses to have them counted.
Type parse_suffixes(Scanner& scanner, Type type) {
  const Scanner::Nested nested(scanner);
  if (scanner.accept("[]")) return parse_suffixes(scanner, Type::list(std::move(type)));
  if (scanner.accept("?")) return parse_suffixes(scanner, Type::optional(std::move(type)));
  return type;
}

}  // namespace

IntExpr parse_size(Scanner& scanner) {
  IntExpr result = parse_product(scanner);
  while (scanner.peek() == '+' || scanner.peek() == '-') {
    const int sign = scanner.accept("+") || !scanner.accept("-") ? 1 : -1;
    result = checked(scanner, result + parse_product(scanner) * sign);
  }
  return result;
}

Type parse_type(Scanner& scanner) {
  const Scanner::Nested nested(scanner);
  return parse_suffixes(scanner, parse_plain_type(scanner));
}

}  // namespace fuseline
