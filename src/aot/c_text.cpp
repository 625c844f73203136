#include "aot/c_text.h"

#include <algorithm>
#include <functional>

#include "fuseline/support/ranges.h"

namespace fuseline::aot {
namespace {

bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_plain(char c) { return is_lower(c) || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9'); }

std::string c_number(int64_t value) {
  return value == INT64_MIN ? "INT64_MIN" : std::to_string(value);
}

std::string c_atom(const Atom& atom) {
  if (atom.kind == Atom::Kind::kSymbol) {
    const auto [index, is_negated] = Coordinate::of(atom);
    return fmt::format("{}sizes[{}]", is_negated ? "-" : "", index);
  }
  const std::string_view function = atom.kind == Atom::Kind::kMinimum    ? "smaller"
                                    : atom.kind == Atom::Kind::kQuotient ? "floor_div"
                                                                         : "floor_mod";
  return fmt::format("{}({}, {})", function, c_expression(atom.left), c_expression(atom.right));
}

}  // namespace

std::string sanitized(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(result, std::not_fn(is_plain), '_');
  return result;
}

std::string upper_case(std::string text) {
  for (char& c : text) c = is_lower(c) ? static_cast<char>(c - 'a' + 'A') : c;
  return text;
}

std::string Identifiers::make(std::string_view prefix, std::string_view name) {
  const std::string wanted = fmt::format("{}_{}", prefix, sanitized(name));
  std::string identifier = wanted;
  for (size_t suffix = taken_.size(); !taken_.insert(upper_case(identifier)).second; ++suffix)
    identifier = fmt::format("{}_{}", wanted, suffix);
  return identifier;
}

std::string c_string(std::string_view text) {
  constexpr std::string_view kHarmless = " _.,:;=+-*/<>()[]%'";
  std::string literal = "\"";
  for (const char c : text) {
    literal += is_plain(c) || contains(kHarmless, c)
                   ? std::string(1, c)
                   : fmt::format("\\{:03o}", static_cast<unsigned char>(c));
  }
  return literal + '"';
}

std::string c_expression(const IntExpr& expr) {
  std::string text;
  for (const IntExpr::Term& term : expr.terms()) {
    if (term.coefficient != 1) text += c_number(term.coefficient) + " * ";
    text += join(term.factors, [](const AtomPtr& atom) { return c_atom(*atom); }, " * ") + " + ";
  }
  return text + c_number(expr.constant_term());
}

std::string c_condition(const Conditions& conditions) {
  const auto text = [](const Guard& condition) {
    constexpr std::string_view kRelations[] = {"==", "!=", ">="};
    return fmt::format("{} {} 0", c_expression(condition.expr),
                       kRelations[static_cast<int>(condition.relation)]);
  };
  return conditions.empty() ? "1" : join(conditions, text, " && ");
}

const std::map<std::string_view, std::string_view>& embedded_files() {
  static const std::map<std::string_view, std::string_view> files{
#include "embedded_files.inc"
  };
  return files;
}

std::string fill_template(std::string_view file, const Values& values) {
  std::string_view rest = embedded_files().at(fmt::format("aot/templates/{}", file));
  std::string text;
  for (size_t start = rest.find('@'); start != rest.npos; start = rest.find('@')) {
    const size_t end = rest.find('@', start + 1);
    const auto found = values.find(rest.substr(start + 1, end - start - 1));
    require<InternalError>(found != values.end(), "{} has an unknown key", file);
    text.append(rest.substr(0, start)).append(found->second);
    rest.remove_prefix(end + 1);
  }
  return text.append(rest);
}

}  // namespace fuseline::aot
