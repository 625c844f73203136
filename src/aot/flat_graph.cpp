#include "aot/flat_graph.h"

#include <algorithm>
#include <set>

#include "aot/assignments.h"
#include "aot/c_text.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ops/state.h"
#include "passes/alias_analysis.h"

namespace fuseline::aot {
namespace {

using Kind = Type::Kind;
using Range = IntExpr::Range;
using Role = FlatGraph::Argument::Kind;

/// What the schedules take a dynamic size to be at least.
constexpr int64_t kTypicalSize = 64;

std::optional<int64_t> lookup(const std::map<std::string, int64_t>& values,
                              const std::string& name) {
  const auto found = values.find(name);
  return found == values.end() ? std::nullopt : std::optional(found->second);
}

/// A library's messages name a file and a line, but nothing of the machine that it was built on.
std::string without_folders(const std::string& mark) {
  const size_t last = mark.find_last_of("/\\");
  const bool names_a_line = last != std::string::npos && mark.find(':', last) != std::string::npos;
  return names_a_line ? mark.substr(last + 1) : mark;
}

}  // namespace

class FlatGraph::Builder {
 public:
  Builder(FlatGraph& flat, const BuildOptions& options)
      : flat_(flat),
        graph_(flat.graph),
        options_(options),
        declared_(graph_),
        front_(graph_.nodes().empty() ? graph_.body().tail() : graph_.nodes().front()) {
    const std::vector<Value*> originals = graph_.inputs();
    flat_.arguments.resize(originals.size());
    const auto examples = mapped(originals, [&](const Value* input) {
      const auto found = options.examples.find(input->name);
      return found == options.examples.end() ? Datum() : found->second;
    });
    typical_ = named_sizes(graph_, examples);

    for (size_t index = 0; index < originals.size(); ++index) {
      Value* input = originals[index];
      const auto range = declared_.integers.find(input);
      const Type type = std::exchange(input->type, Kind::kNone);
      input->replace_all_uses_with(
          flatten(input_name(graph_, index).substr(1), type, examples[index],
                  range == declared_.integers.end() ? nullptr : &range->second));
    }
    for (const auto& bounds : {options.min, options.max}) {
      for (const auto& [name, value] : bounds) {
        require(name.empty() || known_.contains(name), "no size is named '{}'; the model has {}",
                name, known_.empty() ? "none that is dynamic" : join(known_, [](const auto& entry) {
                  return entry.first;
                }));
      }
    }
    if (writes(graph_)) take_state();
  }

 private:
  Value* add_input(const Type& type, const std::string& name, Role role, size_t index) {
    flat_.arguments.push_back({role, index});
    return graph_.add_input(type, name);
  }

  Value* constant(const Datum& value) {
    return graph_.create_constant(value)->insert_before(front_)->output();
  }

  bool is_bounded(const std::string& name) const {
    return options_.max.contains(name) || options_.min.contains(name);
  }

  Value* flatten(const std::string& name, const Type& type, const Datum& example,
                 const Range* range = nullptr) {
    const bool has_example = !example.is<None>();
    if (type.is(Kind::kNone) || (type.is(Kind::kOptional) && !has_example)) return constant({});
    if (type.is(Kind::kOptional)) return flatten(name, type.element(), example, range);
    if (example.is<Dict>()) return dict(name, type, example);
    if (example.items() || type.is(Kind::kTuple)) return container(name, type, example);
    if (type.is(Kind::kTensor) || example.is<Tensor>()) return tensor(name, type, example);

    if (type.is(Kind::kInt) && (range || is_bounded(name) || !has_example)) {
      if (has_example) typical_[name] = example.as<int64_t>();
      return number(name, type, range ? *range : Range{INT64_MIN, INT64_MAX});
    }
    if (type.is(Kind::kFloat) && example.is<int64_t>())
      return constant(static_cast<double>(example.as<int64_t>()));
    if (has_example) return constant(example);
    if (type.is(Kind::kBool)) return number(name, type, {0, 1});
    if (!type.is(Kind::kFloat) && !type.is(Kind::kScalar)) ask_for_example(name, type);
    flat_.inputs.push_back({name, identifiers_.make("in", name), DType::kFloat64, {}, true});
    return add_input(Kind::kFloat, name, Role::kPort, flat_.inputs.size() - 1);
  }

  [[noreturn]] static void ask_for_example(const std::string& name, const Type& type) {
    fail("the input %{} of type {} needs an example, from --input, --inputs or example_inputs",
         name, type.is(Kind::kUntyped) ? "Tensor" : type.str());
  }

  Value* container(const std::string& name, const Type& type, const Datum& example) {
    std::vector<Value*> items;
    const size_t count = example.items() ? example.items()->size() : type.elements().size();
    for (size_t index = 0; index < count; ++index) {
      items.push_back(flatten(fmt::format("{}.{}", name, index), element_type(type, index),
                              example.items() ? (*example.items())[index] : Datum()));
    }
    const bool is_list = type.is(Kind::kList) || (!type.is(Kind::kTuple) && example.is<List>());
    return construct(is_list ? kListConstruct : "prim::TupleConstruct", items, type);
  }

  /// Its keys are built in.
  Value* dict(const std::string& name, const Type& type, const Datum& example) {
    std::vector<Value*> items;
    for (const Datum& pair : *example.items()) {
      const std::string place = fmt::format("{}.{}", name, items.size() / 2);
      items.push_back(constant(pair.items()->front()));
      items.push_back(flatten(place, element_type(element_type(type, 0), 1), pair.items()->back()));
    }
    return construct("prim::DictConstruct", items, type);
  }

  Value* construct(std::string_view kind, const std::vector<Value*>& items, const Type& type) {
    return graph_.create(kind, items, {type.erased()})->insert_before(front_)->output();
  }

  Value* number(const std::string& name, const Type& type, Range declared) {
    require(!known_.contains(name), "both a size and an input are named '{}'", name);
    const IntExpr value = make_dynamic(name, declared, type.is(Kind::kBool));
    if (value.is_constant())
      return constant(type.is(Kind::kBool) ? Datum(value != 0) : Datum(value.constant_term()));
    Value* input = add_input(type, name, type.is(Kind::kBool) ? Role::kBool : Role::kInt,
                             flat_.sizes.size() - 1);
    if (type.is(Kind::kInt)) declare(flat_.sizes.back().range, {input});
    return input;
  }

  Value* tensor(const std::string& name, const Type& type, const Datum& example) {
    const Tensor* given = example.is<None>() ? nullptr : &example.as<Tensor>();
    TensorType details = type.details();
    if (!given && (details.dtype_name.empty() || !details.sizes)) ask_for_example(name, type);
    if (details.dtype_name.empty()) details.dtype_name = info(given->dtype()).ir_name;
    if (!details.sizes) details.sizes.emplace(given->sizes().size());
    require<Unsupported>(details.dtype().has_value(), "the input %{} has the dtype {}", name,
                         details.dtype_name);
    if (given &&
        (given->sizes().size() != details.sizes->size() || given->dtype() != details.dtype()))
      fail("the input %{} must be {}, but is {}", name, type.str(), given->str());

    Port port{name, identifiers_.make("in", name), *details.dtype()};
    for (std::optional<IntExpr>& size : *details.sizes) {
      const std::string own = fmt::format("{}_{}", sanitized(name), port.sizes.size());
      if (!size && given) typical_[own] = given->sizes()[port.sizes.size()];
      if (!size) size = given && !is_bounded(own) ? IntExpr(typical_[own]) : IntExpr::symbol(own);
      port.sizes.push_back(size->substitute([&](const Atom& atom) { return named(atom.name); }));
    }
    details.strides.reset();
    flat_.inputs.push_back(std::move(port));
    return add_input(Type::tensor(details), name, Role::kPort, flat_.inputs.size() - 1);
  }

  IntExpr named(const std::string& name) {
    if (const auto found = known_.find(name); found != known_.end()) {
      require(symbols_.contains(name), "both a size and an input are named '{}'", name);
      return found->second;
    }
    symbols_.insert(name);
    const IntExpr value = make_dynamic(name, declared_.of(name));
    declare(value.range(), {})->attributes.push_back({"size", IntExpr::symbol(name)});
    return value;
  }

  Node* declare(Range range, const std::vector<Value*>& subject) {
    Node* node = graph_.create(kSizeRange, subject)->insert_before(front_);
    node->attributes = {{"min", Datum(range.low)}, {"max", Datum(range.high)}};
    return node;
  }

  /// A new dynamic size, or its value if the bounds leave only one.
  IntExpr make_dynamic(const std::string& name, Range declared, bool is_flag = false) {
    Range range{declared.low == INT64_MIN ? 0 : declared.low, declared.high};
    if (!is_flag) {
      range.low = std::max(declared.low, lookup(options_.min, "").value_or(range.low));
      range.high = std::min(declared.high, lookup(options_.max, "").value_or(range.high));
    }
    range = {lookup(options_.min, name).value_or(range.low),
             lookup(options_.max, name).value_or(range.high)};
    require(range.high != INT64_MAX,
            "the size {0} has no upper bound; give one with --max {0}=N, or max={{'{0}': N}}",
            name);
    require(range.low >= declared.low, "the size {} must be at least {}, not {}", name,
            declared.low, range.low);
    require(range.high <= declared.high, "the size {} must be at most {}, not {}", name,
            declared.high, range.high);
    require(range.low <= range.high, "the size {} cannot be at least {} and at most {}", name,
            range.low, range.high);
    require(range.low >= -kMaxElements && range.high <= kMaxElements,
            "the bounds of the size {} must lie within 2^48", name);
    if (range.low == range.high) return known_[name] = range.low;

    const int64_t typical = lookup(typical_, name).value_or(kTypicalSize);
    // A plan for a size of 0 or 1 may serve no other.
    flat_.sizes.push_back({name, identifiers_.make("dim", name), range,
                           std::clamp(std::max<int64_t>(typical, 2), range.low, range.high)});
    return known_[name] = flat_.coordinate(flat_.sizes.size() - 1);
  }

  /// As an argument, state cannot be folded by a plan that happens only to read it.
  void take_state() {
    const AliasAnalysis aliases(graph_);
    const auto is_state = [&](const Value* value) { return aliases.may_be_written(value); };
    copy_state(graph_, is_state);
    std::map<const void*, Value*> taken;
    for (Node* node : graph_.body().all_nodes()) {
      const Datum* value = node->kind == kConstant ? node->output()->constant() : nullptr;
      if (!value || !value->is<Tensor>() || !is_state(node->output())) continue;
      const auto& initial = value->as<Tensor>();
      Value*& input = taken[initial.data()];
      if (!input || initial.numel() == 0) {
        input = add_input(Kind::kTensor, node->output()->name, Role::kState, flat_.state.size());
        flat_.state.push_back(initial);
      }
      node->output()->replace_all_uses_with(input);
    }
  }

  FlatGraph& flat_;
  Graph& graph_;
  const BuildOptions& options_;
  const DeclaredRanges declared_;
  Node* front_;
  Identifiers identifiers_;
  std::map<std::string, int64_t> typical_;
  std::map<std::string, IntExpr> known_;  ///< The dynamic sizes, and those that their bounds fix.
  std::set<std::string> symbols_;  ///< The names among those that appear in the inputs' types.
};

FlatGraph::FlatGraph(const Graph& source, const BuildOptions& options)
    : graph(source.clone()), output_names(options.output_names) {
  for (Node* node : graph.body().all_nodes())
    node->source.mark = without_folders(node->source.mark);
  for (const auto& [name, example] : options.examples) {
    const auto is_it = [&, &name = name](const Value* input) { return input->name == name; };
    require(any_of(graph.inputs(), is_it), "the graph has no input '{}'", name);
  }
  assign_in_place(graph);
  Builder(*this, options);
}

IntExpr FlatGraph::coordinate(size_t index) const {
  return Coordinate{index}.symbol(sizes[index].identifier, sizes[index].range);
}

std::vector<Datum> FlatGraph::arguments_at(const Dims& point) const {
  return mapped(arguments, [&](const Argument& argument) -> Datum {
    switch (argument.kind) {
      case Role::kNone: return {};
      case Role::kInt: return point[argument.index];
      case Role::kBool: return point[argument.index] != 0;
      case Role::kState: return state[argument.index];
      case Role::kPort: break;
    }
    const Port& port = inputs[argument.index];
    if (port.is_float_input) return 0.5;
    return Tensor::empty(
        port.dtype, mapped(port.sizes, [&](const IntExpr& size) { return value_at(size, point); }));
  });
}

std::string FlatGraph::describe(const Dims& point) const {
  size_t index = 0;
  return join(sizes, [&](const DynamicSize& size) {
    return fmt::format("{} = {}", size.name, point[index++]);
  });
}

}  // namespace fuseline::aot
