#include "formats/script/overloads.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "passes/lower_script.h"

namespace fuseline::script {
namespace {

using enum Type::Kind;

/// The operators on numbers whose result is an int if their operands are.
constexpr std::string_view kKeepsInts[] = {
    "aten::add",    "aten::sub", "aten::mul", "aten::neg", "aten::floordiv", "aten::remainder",
    "aten::divmod", "aten::sum", "prim::abs", "prim::min", "prim::max"};

/// Matches arguments to one schema, and learns what its type variables stand for.
class SchemaMatcher {
 public:
  /// Old archives rely on `converts`, which lets an int be a float or a list of ints.
  SchemaMatcher(const Schema& schema, const std::vector<ArgumentType>& arguments, bool converts)
      : schema_(schema), arguments_(arguments), converts_(converts) {}

  std::optional<Match> run() {
    const std::vector<Parameter>& parameters = schema_.arguments;
    Match match{&schema_, std::vector<std::optional<size_t>>(parameters.size())};
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const auto& [keyword, type] = arguments_[index];
      const size_t place =
          keyword.empty()
              ? index
              : std::ranges::find(parameters, keyword, &Parameter::name) - parameters.begin();
      if (place >= parameters.size()) {
        if (!schema_.variadic || !keyword.empty()) return std::nullopt;
        match.operands.emplace_back(index);
        continue;
      }
      const Parameter& parameter = parameters[place];
      if (match.operands[place] || (parameter.keyword_only && keyword.empty() && !converts_))
        return std::nullopt;
      if (!fits(parameter.type, type) && !(converts_ && parameter.accepts_single && type.is(kInt)))
        return std::nullopt;
      match.operands[place] = index;
    }
    for (size_t place = 0; place < parameters.size(); ++place) {
      if (!match.operands[place] && !parameters[place].default_value) return std::nullopt;
    }
    match.results =
        mapped(schema_.results, [&](const Parameter& result) { return filled(result.type); });
    return match;
  }

 private:
  bool fits(const Type& wanted, const Type& given) {
    if (wanted.is(kOther)) {
      if (wanted.str().size() > 2) return given.is(kUntyped) || given == wanted;
      variables_.try_emplace(wanted.str(), given);
      return true;
    }
    if (wanted.is(kUntyped) || given.is(kUntyped)) return true;
    if (wanted.is(kOptional))
      return given.is(kNone) ||
             fits(wanted.element(), given.is(kOptional) ? given.element() : given);
    if (wanted.is(kScalar)) {
      numbers_.push_back(given.kind());
      return given.kind() >= kInt && given.kind() <= kScalar;
    }
    if (converts_ && wanted.admits(kScalar) && given.admits(kScalar) && !given.is(kOther) &&
        !given.is(kFloat))
      return true;
    if (converts_ && wanted.is(kDevice) && given.is(kString)) return true;
    if (wanted.kind() != given.kind()) return false;

    // The table writes `Any` for the keys of a dict, and `k` where it gives one back.
    if (wanted.is(kDict)) variables_.try_emplace("k", given.elements()[0]);
    return std::ranges::equal(wanted.elements(), given.elements(),
                              [&](const Type& a, const Type& b) { return fits(a, b); });
  }

  Type kind_of_number() const {
    if (schema_.name == "aten::sqrt") return kFloat;
    if (!contains(kKeepsInts, schema_.name) || numbers_.empty() || contains(numbers_, kScalar))
      return kScalar;
    return contains(numbers_, kFloat) ? kFloat : kInt;
  }

  Type filled(const Type& type) const {
    const auto parts = mapped(type.elements(), [&](const Type& part) { return filled(part); });
    if (type.is(kScalar)) return kind_of_number();
    if (type.is(kList)) return Type::list(parts[0]);
    if (type.is(kOptional)) return parts[0].is(kOptional) ? parts[0] : Type::optional(parts[0]);
    if (type.is(kTuple)) return Type::tuple(parts);
    if (type.is(kDict))
      return Type::dict(parts[0].is(kUntyped) ? filled(Type::other("k")) : parts[0], parts[1]);
    if (!type.is(kOther)) return type;
    const auto found = variables_.find(type.str());
    return found == variables_.end() ? kUntyped : found->second;
  }

  const Schema& schema_;
  const std::vector<ArgumentType>& arguments_;
  bool converts_;
  std::map<std::string, Type> variables_;
  std::vector<Type::Kind> numbers_;  ///< The kinds that have been given for a `Scalar`.
};

bool is_partly_unknown(const Type& type) {
  return type.is(kUntyped) || any_of(type.elements(), is_partly_unknown);
}

}  // namespace

const std::vector<Overloads::Candidate>& Overloads::own(const std::string& name) {
  const auto [place, is_new] = own_.try_emplace(name);
  if (!is_new) return place->second;
  for (const Operator* op : overloads_of(name)) place->second.push_back({op->schema});
  for (const Schema& schema : passes::script_overloads()) {
    if (schema.name == name)
      place->second.push_back({schema, {{"overload", Datum(schema.overload)}}});
  }
  return place->second;
}

const std::vector<Overloads::Candidate>& Overloads::foreign(const std::string& name) {
  const auto [place, is_new] = foreign_by_name_.try_emplace(name);
  if (!is_new || !foreign_) return place->second;
  for (const auto& [text, is_random] : foreign_(name)) {
    try {
      Candidate candidate{parse_schemas(text).at(0), {{"schema", Datum(text)}}};
      candidate.attributes.push_back({"overload", Datum(candidate.schema.overload)});
      if (is_random) candidate.attributes.push_back({"random", Datum(1)});
      place->second.push_back(std::move(candidate));
    } catch (const InvalidProgram&) {
      continue;  // It has types that a graph lacks.
    }
  }
  return place->second;
}

std::optional<Match> Overloads::match(const std::string& name,
                                      const std::vector<ArgumentType>& arguments) {
  // What an unknown operator returns fits any parameter, so the first overload may be the wrong
  // one.
  const bool is_guess =
      any_of(arguments, [](const ArgumentType& x) { return is_partly_unknown(x.type); });
  const auto search = [&](const std::vector<Candidate>& candidates, bool converts) {
    std::optional<Match> first;
    for (const Candidate& candidate : candidates) {
      std::optional<Match> match = SchemaMatcher(candidate.schema, arguments, converts).run();
      if (match && first && match->results != first->results)
        first->results.assign(first->results.size(), kUntyped);
      if (!match || first) continue;
      match->attributes = candidate.attributes;
      first = std::move(match);
      if (!is_guess) break;
    }
    return first;
  };
  for (const bool converts : {false, true}) {
    if (std::optional<Match> match = search(own(name), converts)) return match;
    if (std::optional<Match> match = search(foreign(name), converts)) return match;
  }
  return std::nullopt;
}

}  // namespace fuseline::script
