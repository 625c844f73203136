#include "formats/pt2/sizes.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "formats/pt2/calling.h"
#include "formats/pt2/expression.h"
#include "formats/pt2/schema.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ir/scanner.h"

namespace fuseline::pt2 {
namespace {

using Kind = Type::Kind;

/// Export reasons as if a symbolic size were at least 2, but lets the program run on 0 and 1.
constexpr int64_t kAssumedLeast = 2;

/// Any layout is accepted, as by a graph that was captured.
constexpr std::string_view kLayoutQueries[] = {".stride()", ".storage_offset()", "._base"};

std::string identifier(std::string text) {
  std::ranges::replace_if(text, [](char c) { return !std::isalnum(c & 0xFF) || c & 0x80; }, '_');
  return text.empty() || is_digit(text[0]) ? "_" + text : text;
}

/// A size of an input, or an int among the inputs, that is symbolic.
struct SymbolicInput {
  Value* input;
  size_t dim;
  std::string text;
  std::optional<IntExpr> linear;  ///< It is an expression of the archive's symbols.

  bool is_size() const { return input->type.is(Kind::kTensor); }
};

class Declarer {
 public:
  Declarer(const Json& program, const std::vector<UserInput>& inputs, GraphBuilder& builder)
      : program_(program), builder_(builder) {
    for (const UserInput& input : inputs) {
      by_path_.emplace(input.path, input.value);
      for (size_t dim = 0; dim < input.measures.size(); ++dim)
        add_measure(input.value, dim, Tagged(input.measures[dim]));
    }
    // Guards also name a leaf by its number, or with underscores between its keys.
    for (size_t index = 0; index < inputs.size(); ++index) {
      by_path_.emplace(fmt::format("flat_args{}{}", kKeySeparator, index), inputs[index].value);
      by_path_.emplace(identifier(inputs[index].path), inputs[index].value);
    }
  }

  void declare() {
    for (const SymbolicInput& measure : measures_) {
      if (measure.is_size() && measure.linear && measure.linear->atom()) define(measure);
    }
    for (const SymbolicInput& measure : measures_) {
      if (measure.is_size()) define(measure);
    }
    for (const SymbolicInput& measure : measures_) {
      if (!measure.is_size()) declare_integer(measure);
    }
    for (const SymbolicInput& measure : measures_) state(measure);
    for (const Json& guard : program_.value("guards_code", Json::array())) check(text_of(guard));
  }

 private:
  /// Where a symbol gets its value: it is `(measure - rest) / factor`.
  struct Definition {
    const SymbolicInput* measure;
    int64_t factor;
    int64_t rest;
    std::string name;  ///< Its name in the types; empty for an int.
    Value* value = nullptr;
  };

  void add_measure(Value* input, size_t dim, const Tagged& size) {
    if (size.tag == "as_expr") {
      const std::string& text = text_of(size.value.at("expr_str"));
      measures_.push_back({input, dim, text, linear_size(text)});
      if (measures_.back().linear) note_least(*measures_.back().linear);
    } else if (input->type.is(Kind::kInt)) {
      const int64_t only = integer_of(size.value);
      add_range({input}, {only, only});
    }
  }

  /// A size is named for the first dimension that has it.
  std::string new_name(const SymbolicInput& measure) {
    std::string name = fmt::format("{}_{}", identifier(measure.input->name), measure.dim);
    while (!names_.insert(name).second) name += fmt::format("_{}", names_.size());
    return name;
  }

  IntExpr::Range range_of(const std::string& symbol, int64_t least) const {
    IntExpr::Range range{least, INT64_MAX};
    const Json& ranges = program_.at("range_constraints");
    if (!ranges.contains(symbol)) return range;
    const Json& low = ranges[symbol].at("min_val");
    const Json& high = ranges[symbol].at("max_val");
    if (!low.is_null() && integer_of(low) > kAssumedLeast) range.low = integer_of(low);
    if (!high.is_null() && integer_of(high) < INT64_MAX - 1) range.high = integer_of(high);
    return range;
  }

  /// A derived size has a range of its own, under a name such as `2*s0 + 1`.
  void note_least(const IntExpr& linear) {
    const std::optional<LinearSize> size = LinearSize::of(linear, {});
    if (!size || size->factor <= 0 || size->rest.constant_term() < -kMaxElements) return;
    const int64_t rest = size->rest.constant_term();
    std::string name = size->symbol.str();
    if (size->factor != 1) name = fmt::format("{}*{}", size->factor, name);
    if (rest != 0) name += fmt::format(" {} {}", rest < 0 ? '-' : '+', std::abs(rest));
    const int64_t low = range_of(name, 0).low;
    int64_t& least = least_[size->symbol.str()];
    if (low > 0)
      least = std::max(least, ceil_div(IntExpr(low) - rest, size->factor).constant_term());
  }

  Node* add_range(const std::vector<Value*>& subject, IntExpr::Range range) {
    Node* node = builder_.insert(kSizeRange, subject, {});
    if (range.low != INT64_MIN) node->attributes.push_back({"min", Datum(range.low)});
    if (range.high != INT64_MAX) node->attributes.push_back({"max", Datum(range.high)});
    return node;
  }

  /// The one symbol of a measure, if that is new and can be solved for.
  std::optional<LinearSize> new_symbol(const SymbolicInput& measure) const {
    std::optional<LinearSize> size;
    if (measure.linear) size = LinearSize::of(*measure.linear, {});
    const bool is_new = size && size->factor > 0 && !symbols_.contains(size->symbol.str());
    return is_new ? size : std::nullopt;
  }

  void define(const SymbolicInput& measure) {
    const std::optional<LinearSize> size = new_symbol(measure);
    if (!size) return;
    const std::string name = new_name(measure);
    symbols_[size->symbol.str()] = {&measure, size->factor, size->rest.constant_term(), name};
    IntExpr::Range range = range_of(size->symbol.str(), 0);
    range.low = std::max(range.low, least_[size->symbol.str()]);
    if (range.low == 0) range.low = INT64_MIN;
    if (range.low == INT64_MIN && range.high == INT64_MAX) return;
    std::vector<Attribute>& attributes = add_range({}, range)->attributes;
    attributes.insert(attributes.begin(), {"size", IntExpr::symbol(name)});
  }

  /// With a range, even an unbounded one, an int is dynamic from the first call.
  void declare_integer(const SymbolicInput& measure) {
    IntExpr::Range range{INT64_MIN, INT64_MAX};
    if (const std::optional<LinearSize> size = new_symbol(measure);
        size && measure.linear->atom()) {
      symbols_[size->symbol.str()] = {&measure, 1, 0};
      range = range_of(size->symbol.str(), 0);
    }
    add_range({measure.input}, range);
  }

  /// The measure in terms of the names in the types, if it can be written so.
  std::optional<IntExpr> in_names(const SymbolicInput& measure) const {
    const auto is_named = [&](const IntExpr& symbol) {
      return symbols_.contains(symbol.str()) && !symbols_.at(symbol.str()).name.empty();
    };
    if (!measure.linear || measure.linear->range().high < 0 ||
        !all_of(measure.linear->symbols(), is_named))
      return std::nullopt;
    return measure.linear->substitute(
        [&](const Atom& atom) { return IntExpr::symbol(symbols_.at(atom.name).name); });
  }

  void state(const SymbolicInput& measure) {
    std::string label = measure.input->name;
    if (measure.is_size()) {
      const std::optional<IntExpr> size = in_names(measure);
      TensorType type = measure.input->type.details();
      (*type.sizes)[measure.dim] = size ? *size : IntExpr::symbol(new_name(measure));
      measure.input->type = Type::tensor(std::move(type));
      if (size) return;
      label += fmt::format(".size({})", measure.dim);
    } else if (measure.linear && measure.linear->atom() &&
               symbols_.at(measure.linear->str()).measure == &measure) {
      return;
    }
    Value* wanted = import_expression(measure.text, names(), builder_);
    builder_.assume(builder_.number("eq", {value_of(measure), wanted}),
                    fmt::format("{} == {}", label, readable(measure.text)));
  }

  /// SymPy's text, with each symbol as the size that defines it.
  std::string readable(std::string_view text) const {
    constexpr std::string_view kStart = "Symbol('";
    std::string result;
    for (size_t at = text.find(kStart); at != std::string_view::npos; at = text.find(kStart)) {
      result += text.substr(0, at);
      text.remove_prefix(at + kStart.size());
      const auto found = symbols_.find(std::string(text.substr(0, text.find('\''))));
      if (found == symbols_.end()) break;
      const Definition& definition = found->second;
      result += definition.name.empty() ? definition.measure->input->name : definition.name;
      text.remove_prefix(text.find(')') + 1);
    }
    return result.append(text);
  }

  void check(const std::string& guard) {
    for (const std::string_view query : kLayoutQueries) {
      if (guard.find(query) != std::string::npos) return;
    }
    builder_.assume(import_expression(guard, names(), builder_), guard);
  }

  Value* value_of(const SymbolicInput& measure) {
    if (!measure.is_size()) return measure.input;
    Value* dim = builder_.constant(static_cast<int64_t>(measure.dim));
    return builder_.insert("aten::sym_size", {measure.input, dim}, {Kind::kInt})->output();
  }

  Value* symbol_value(const std::string& symbol) {
    const auto found = symbols_.find(symbol);
    require<Unsupported>(found != symbols_.end(), "no size of an input gives the value of {}",
                         symbol);
    auto& [measure, factor, rest, name, value] = found->second;
    if (value) return value;
    value = value_of(*measure);
    if (rest != 0) value = builder_.number("sub", {value, builder_.constant(rest)});
    if (factor != 1) value = builder_.number("floordiv", {value, builder_.constant(factor)});
    return value;
  }

  Value* input_value(const std::vector<std::string>& keys) const {
    require(!keys.empty(), "a condition on its sizes names no input");
    const std::string path = join(keys, std::identity(), std::string(1, kKeySeparator));
    // The signature names the items of `*args` as in `args_0`, and leaves out the name of
    // `**kwargs`.
    const std::string rest = path.substr(path.find(kKeySeparator) + 1);
    for (const std::string& name : {path, keys[0] + "_" + rest, identifier(path), rest}) {
      if (by_path_.contains(name)) return by_path_.at(name);
    }
    fail<Unsupported>("a condition on its sizes is about {}, which is not an input",
                      join(keys, std::identity(), "."));
  }

  Names names() {
    return {[this](const std::string& symbol) { return symbol_value(symbol); },
            [this](const std::vector<std::string>& keys) { return input_value(keys); }};
  }

  const Json& program_;
  GraphBuilder& builder_;
  std::vector<SymbolicInput> measures_;
  std::map<std::string, Definition> symbols_;

  /// The least value of each symbol, as the sizes derived from it require.
  std::map<std::string, int64_t> least_;

  std::map<std::string, Value*> by_path_;
  std::set<std::string> names_;
};

}  // namespace

void declare_sizes(const Json& program, const std::vector<UserInput>& inputs,
                   GraphBuilder& builder) {
  Declarer(program, inputs, builder).declare();
}

}  // namespace fuseline::pt2
