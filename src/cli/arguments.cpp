#include <map>
#include <random>

#include "cli/commands.h"
#include "formats/argument_file.h"
#include "formats/npy.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ir/literal_parser.h"

namespace fuseline::cli {
namespace {

using Kind = Type::Kind;

/// For a size that neither the graph nor the command line gives.
constexpr int64_t kDefaultSize = 8;

Datum parse_value(const std::string& name, const std::string& text, const Type& type) {
  if (type.is(Kind::kString)) return text;
  if (type.holds_tensor() && text != "None") return read_npy(InputFile(text));
  Scanner scanner(text, "--input " + name);
  const std::optional<Datum> value = parse_literal(scanner, type);
  if (!value || !scanner.at_end())
    fail<UsageError>("'{}' is not a value of type {}", text, type.str());
  return *value;
}

class Generator {
 public:
  Generator(const Graph& graph, const Request& request) : engine_(request.seed), ranges_(graph) {
    Shape symbols;
    for (const Value* input : graph.inputs()) {
      for (const auto& size : input->type.details().sizes.value_or(PartialShape()))
        append(symbols, size.value_or(0).symbols());
    }
    for (const std::string& assignment : request.sizes) {
      const auto [name, text] = split_assignment(assignment);
      require<UsageError>(name.empty() || contains(symbols, IntExpr::symbol(name)),
                          "no input has a size named '{}'", name);
      const Datum size = parse_value(name, text, Kind::kInt);
      require<UsageError>(size.is<int64_t>() && size.as<int64_t>() >= 0,
                          "--size needs a whole number, not '{}'", text);
      sizes_[name] = size.as<int64_t>();
    }
  }

  /// Takes the dynamic sizes from the inputs that are given; the others are None.
  void learn_sizes(const Graph& graph, const std::vector<Datum>& given) {
    sizes_.merge(named_sizes(graph, given));
    for (size_t index = 0; index < given.size(); ++index) {
      const std::optional<PartialShape>& declared = graph.inputs()[index]->type.details().sizes;
      if (!given[index].is<Tensor>() || !declared) continue;
      const Dims& actual = given[index].as<Tensor>().sizes();
      for (size_t dim = 0; dim < std::min(actual.size(), declared->size()); ++dim) {
        if (!(*declared)[dim]) sizes_.try_emplace("", actual[dim]);
      }
    }
  }

  Datum make(const Value& input) {
    const auto range = ranges_.integers.find(&input);
    return range == ranges_.integers.end() ? make(input.name, input.type)
                                           : Datum(nearest(1, range->second));
  }

 private:
  static int64_t nearest(int64_t value, IntExpr::Range range) {
    return std::max(std::min(value, range.high), range.low);
  }

  Datum make(const std::string& name, const Type& type) {
    if (type.is(Kind::kFloat) || type.is(Kind::kScalar)) return element(DType::kFloat64).real();
    if (type.is(Kind::kInt)) return 1;
    if (type.is(Kind::kBool)) return true;
    if (type.is(Kind::kOptional) || type.is(Kind::kNone)) return {};
    if (type.is(Kind::kTuple))
      return Tuple{mapped(type.elements(), [&](const Type& part) { return make(name, part); })};

    const TensorType& details = type.details();
    const std::optional<DType> dtype = details.dtype();
    if (!dtype || !details.sizes) {
      fail<UsageError>(
          "cannot make a random input %{0} of type {1}; give it with --input {0}=FILE.npy", name,
          type.is(Kind::kUntyped) ? "Tensor" : type.str());
    }
    const Tensor tensor = Tensor::empty(
        *dtype, mapped(*details.sizes, [&](const auto& size) { return choose(size); }));
    const int64_t count = tensor.numel();
    for (int64_t index = 0; index < count; ++index) tensor.set(index, element(*dtype));
    return with_declared_strides(tensor, details);
  }

  int64_t choose(const std::optional<IntExpr>& size) const {
    const auto named = [&](const std::string& name) {
      const auto found = sizes_.contains(name) ? sizes_.find(name) : sizes_.find("");
      return found == sizes_.end() ? nearest(kDefaultSize, ranges_.of(name)) : found->second;
    };
    if (!size) return named("");
    return size->substitute([&](const Atom& atom) { return named(atom.name); }).constant_term();
  }

  /// Floats lie in (0, 1), where most functions are defined. Integers are 0 or 1, and so are
  /// valid as indices and masks.
  Scalar element(DType dtype) {
    const uint64_t bits = engine_();
    if (is_floating(dtype)) return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52;
    return static_cast<int64_t>(bits >> 63);
  }

  std::mt19937_64 engine_;
  DeclaredRanges ranges_;
  std::map<std::string, int64_t> sizes_;
};

[[noreturn]] void refuse_name(const Graph& graph, const std::string& name) {
  fail<UsageError>("the graph has no input '{}'; its inputs are: {}", name,
                   join(graph.inputs(), [](const Value* input) { return input->name; }));
}

const Value& find_input(const Graph& graph, const std::string& name) {
  for (const Value* input : graph.inputs()) {
    if (input->name == name) return *input;
  }
  refuse_name(graph, name);
}

}  // namespace

std::pair<std::string, std::string> split_assignment(std::string_view text) {
  if (text.starts_with('%')) text.remove_prefix(1);
  const size_t equals = text.find('=');
  if (equals == std::string_view::npos) return {"", std::string(text)};
  return {std::string(text.substr(0, equals)), std::string(text.substr(equals + 1))};
}

std::map<const Value*, Datum> given_arguments(const Model& model, const Request& request) {
  const Graph& graph = model.graph;
  std::map<const Value*, Datum> given;
  if (!request.inputs_file.empty()) {
    StoredArguments stored = read_arguments(request.inputs_file, graph);
    if (!stored.unknown.empty()) refuse_name(graph, stored.unknown.front());
    given = std::move(stored.given);
  }
  for (const std::string& assignment : request.inputs) {
    const auto [name, text] = split_assignment(assignment);
    require<UsageError>(!name.empty(), "--input needs NAME=FILE.npy or NAME=VALUE, not '{}'",
                        assignment);
    const Value& input = find_input(graph, name);
    given[&input] = parse_value(name, text, input.type);
  }
  for (const auto& [name, value] : model.defaults)
    given.try_emplace(&find_input(graph, name), value);
  return given;
}

std::vector<Datum> gather_arguments(const Model& model, const Request& request) {
  const Graph& graph = model.graph;
  std::map<const Value*, Datum> given = given_arguments(model, request);
  Generator generator(graph, request);
  generator.learn_sizes(graph, mapped(graph.inputs(), [&](const Value* input) {
                          return given.contains(input) ? given[input] : Datum();
                        }));
  return mapped(graph.inputs(), [&](const Value* input) {
    return given.contains(input) ? given[input] : generator.make(*input);
  });
}

}  // namespace fuseline::cli
