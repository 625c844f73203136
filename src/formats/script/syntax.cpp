#include "formats/script/syntax.h"

#include <cmath>

#include "fuseline/ir/graph.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/scanner.h"

namespace fuseline::script {
namespace {

constexpr int64_t kMostSyntaxParts = 4'000'000;

class ScriptParser {
 public:
  ScriptParser(std::string_view text, const std::string& origin)
      : text_(text), scanner_(text, origin) {}

  /// The statements that are indented further than `outer`.
  std::vector<Statement> block(int64_t outer) {
    const Scanner::Nested nested(scanner_);
    std::vector<Statement> statements;
    const int64_t own = indentation();
    while (own > outer && indentation() == own) {
      if (scanner_.accept("import")) {
        scanner_.name("a module");
      } else if (!scanner_.accept("pass")) {
        statements.push_back(statement(own));
      }
      if (!is_at_line_start()) scanner_.fail_expecting("the end of the line");
    }
    if (indentation() > outer)
      scanner_.fail_at(scanner_.position(), "this line is wrongly indented");
    return statements;
  }

 private:
  using enum Expression::Kind;

  /// The spaces before the next token, if it starts a line. The end of the text has -1.
  std::optional<int64_t> spaces_before() {
    if (scanner_.at_end()) return -1;
    const size_t position = scanner_.position();
    const size_t last = text_.substr(0, position).find_last_not_of(' ');
    if (last != std::string_view::npos && text_[last] != '\n') return std::nullopt;
    return position - (last + 1);
  }

  bool is_at_line_start() { return spaces_before().has_value(); }

  int64_t indentation() {
    const std::optional<int64_t> spaces = spaces_before();
    if (!spaces) scanner_.fail_expecting("a new line");
    return *spaces;
  }

  /// As `Scanner::accept`, but a token at the start of a line belongs to the next statement.
  bool continues_with(std::string_view token) {
    return scanner_.peek() == token[0] && !is_at_line_start() && scanner_.accept(token);
  }

  Statement statement(int64_t indent) {
    using Kind = Statement::Kind;
    Statement result{.line = scanner_.line()};
    const auto starts = [&](std::string_view word, Kind kind) {
      const bool is_there = scanner_.accept(word);
      if (is_there) result.kind = kind;
      return is_there;
    };
    if (starts("return", Kind::kReturn)) {
      result.value = expressions();
      return result;
    }
    if (starts("def", Kind::kFunction)) {
      signature(result);
    } else if (starts("class", Kind::kClass)) {
      result.name = scanner_.name("a name");
      if (scanner_.peek() == '(') result.type = atom();
    } else if (starts("if", Kind::kIf) || starts("while", Kind::kWhile)) {
      result.value = expression();
    } else if (starts("for", Kind::kFor)) {
      result.targets.push_back(atom());
      for (const std::string_view token : {"in", "range"}) scanner_.expect(token);
      result.value = atom();
    } else if (starts("with", Kind::kWith)) {
      result.value = expression();
      if (scanner_.accept("as")) result.targets.push_back(atom());
    } else {
      return assignment(std::move(result));
    }

    scanner_.expect(":");
    result.body = block(indent);
    if (result.kind == Kind::kIf && indentation() == indent && scanner_.accept("else")) {
      scanner_.expect(":");
      result.otherwise = block(indent);
    }
    return result;
  }

  void signature(Statement& function) {
    function.name = scanner_.name("a name");
    scanner_.expect("(");
    scanner_.sequence(")", [&] {
      Statement& parameter = function.parameters.emplace_back();
      parameter.name = scanner_.name("a parameter");
      count_part();
      if (scanner_.accept(":")) parameter.type = expression();
      if (scanner_.accept("=")) parameter.value = expression();
    });
    if (scanner_.accept("->")) function.type = expression();
  }

  Statement assignment(Statement result) {
    Expression first = expressions(&result.unpacks);
    if (continues_with(":")) result.type = expression();
    if (continues_with("=")) result.value = expressions();
    if (!result.type && !result.value) {
      result.unpacks = false;
      result.value = std::move(first);
    } else if (result.unpacks) {
      result.targets = std::move(first.parts);
    } else {
      result.targets.push_back(std::move(first));
    }
    return result;
  }

  /// Several that are separated by commas are a tuple.
  Expression expressions(bool* has_comma = nullptr) {
    Expression first = expression();
    if (scanner_.peek() != ',') return first;
    if (has_comma) *has_comma = true;
    Expression tuple = start(kTuple);
    tuple.parts.push_back(std::move(first));
    while (continues_with(",") && scanner_.peek() != '=' && !is_at_line_start())
      tuple.parts.push_back(expression());
    return tuple;
  }

  void count_part() {
    if (++parts_ > kMostSyntaxParts) scanner_.fail_at(scanner_.position(), "the code is too long");
  }

  Expression start(Expression::Kind kind) {
    count_part();
    return {.kind = kind, .offset = static_cast<uint32_t>(scanner_.position())};
  }

  /// `depth` counts how often one expression has been wrapped, which is nesting too.
  Expression wrap(Expression::Kind kind, Expression inner, int& depth) {
    if (++depth > kMaxNesting / 4) scanner_.fail_at(inner.offset, "this expression is too long");
    Expression outer = start(kind);
    outer.offset = inner.offset;
    outer.parts.push_back(std::move(inner));
    return outer;
  }

  /// The scanner takes a name with all its dots as one token.
  Expression with_attributes(Expression result, std::string_view names, int& depth) {
    while (!names.empty()) {
      result = wrap(kAttribute, std::move(result), depth);
      result.name = names.substr(1, names.find('.', 1) - 1);
      names.remove_prefix(1 + result.name.size());
    }
    return result;
  }

  Expression expression() {
    const Scanner::Nested nested(scanner_);
    Expression result = atom();
    for (int depth = 0;;) {
      if (scanner_.peek() == '.' && !is_at_line_start()) {
        result = with_attributes(std::move(result), scanner_.name("a name"), depth);
      } else if (continues_with("(")) {
        result = wrap(kCall, std::move(result), depth);
        scanner_.sequence(")", [&] { result.parts.push_back(argument()); });
      } else if (continues_with("[")) {
        result = wrap(kIndex, std::move(result), depth);
        scanner_.sequence("]", [&] { result.parts.push_back(subscript()); });
      } else {
        return result;
      }
    }
  }

  Expression argument() {
    Expression first = expression();
    if (!first.is(kName) || !scanner_.accept("=")) return first;
    Expression value = expression();
    value.keyword = first.name;
    return value;
  }

  Expression subscript() {
    Expression first = expression();
    if (!scanner_.accept(":")) return first;
    Expression slice = start(kSlice);
    slice.parts.push_back(std::move(first));
    slice.parts.push_back(expression());
    return slice;
  }

  Expression atom() {
    const char next = scanner_.peek();
    Expression result = start(kConstant);
    if (next == '"' || next == '\'') {
      result.constant = scanner_.string();
    } else if (is_digit(next) || next == '-') {
      read_number(result);
    } else if (scanner_.accept("(")) {
      return in_parentheses(std::move(result));
    } else if (scanner_.accept("[")) {
      result.kind = kList;
      scanner_.sequence("]", [&] { result.parts.push_back(expression()); });
    } else if (scanner_.accept("{")) {
      result.kind = kDict;
      scanner_.sequence("}", [&] {
        result.parts.push_back(expression());
        scanner_.expect(":");
        result.parts.push_back(expression());
      });
    } else {
      return named(std::move(result));
    }
    return result;
  }

  Expression in_parentheses(Expression tuple) {
    tuple.kind = kTuple;
    bool has_comma = false;
    scanner_.sequence(")", [&] {
      tuple.parts.push_back(expression());
      has_comma |= scanner_.peek() == ',';
    });
    return tuple.parts.size() == 1 && !has_comma ? std::move(tuple.parts[0]) : std::move(tuple);
  }

  void read_number(Expression& result) {
    const std::optional<Scalar> number = scanner_.number();
    if (!number) scanner_.fail_expecting("a number");
    if (is_complex(number->dtype())) {
      result.constant = Complex(number->real(), number->imag());
    } else {
      result.constant = is_floating(number->dtype()) ? Datum(number->real()) : number->integer();
    }
  }

  Expression named(Expression result) {
    const std::pair<std::string_view, Datum> constants[] = {{"None", {}},
                                                            {"True", true},
                                                            {"False", false},
                                                            {"inf", double{INFINITY}},
                                                            {"nan", double{NAN}}};
    const std::string_view text = scanner_.name("an expression");
    for (const auto& [word, value] : constants) {
      if (word != text) continue;
      result.constant = value;
      return result;
    }
    result.kind = kName;
    result.name = text.substr(0, text.find('.'));
    int depth = 0;
    return with_attributes(std::move(result), text.substr(std::min(text.find('.'), text.size())),
                           depth);
  }

  std::string_view text_;
  Scanner scanner_;
  int64_t parts_ = 0;
};

}  // namespace

std::string Expression::dotted() const {
  if (is(Kind::kName)) return std::string(name);
  const std::string owner = is(Kind::kAttribute) ? parts[0].dotted() : "";
  return owner.empty() ? owner : fmt::format("{}.{}", owner, name);
}

std::vector<Statement> parse_script(std::string_view text, const std::string& origin) {
  return ScriptParser(text, origin).block(-1);
}

}  // namespace fuseline::script
