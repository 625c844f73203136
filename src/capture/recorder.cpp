// The inputs and the operators of a recording. `recorder_questions.cpp` has what Python code asks,
// and `recorder_graphs.cpp` makes graphs of what has been recorded.

#include "capture/recorder.h"

#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ops/operator.h"
#include "ops/state.h"
#include "passes/identity.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;
using Values = Recorder::Values;

/// The type of a value, with `*` for each size and stride that is not a constant.
Type type_of(const Arg& value, bool has_sizes) {
  if (!value.is<Sym>()) return value.is<Opaque>() ? Type::opaque() : value.erased_type();
  TensorType details = value.type().details();
  for (std::optional<PartialShape>* shape : {&details.sizes, &details.strides}) {
    if (!has_sizes) shape->reset();
    if (!*shape) continue;
    for (std::optional<IntExpr>& size : **shape) {
      if (!size->is_constant()) size.reset();
    }
  }
  return Type::tensor(std::move(details));
}

Datum without_memory(const Datum& datum) {
  return map_leaves(datum, [](const Datum& leaf) -> Datum {
    if (leaf.is<Opaque>()) return Opaque();
    if (!leaf.is<Tensor>()) return leaf;
    const auto& tensor = leaf.as<Tensor>();
    Tensor outline(tensor.dtype(), tensor.sizes(), tensor.strides(), nullptr);
    outline.provenance.is_conjugate = tensor.provenance.is_conjugate;
    return outline;
  });
}

void add_range(Node* node, IntExpr::Range range, int64_t usual_low) {
  if (range.low > usual_low) node->attributes.push_back({"min", Datum(range.low)});
  if (range.high < INT64_MAX) node->attributes.push_back({"max", Datum(range.high)});
}

}  // namespace

Recorder::Recorder(const Recorder* earlier) : is_symbolic_(earlier != nullptr) {
  if (earlier) answers_ = earlier->answers_;
}

Recorder::Known& Recorder::known(const Value* value) {
  if (value->id() >= known_.size()) known_.resize(builder_.graph.value_count());
  return known_[value->id()];
}

const Arg& Recorder::arg(const Value* value) {
  std::optional<Arg>& result = known(value).arg;
  if (!result && value->constant()) result = Arg::from(*value->constant(), tracer_);
  require<Undecided>(result.has_value(), "it needs a value that depends on the data");
  return *result;
}

Value* Recorder::define(Value* value, Arg result, uint8_t doubts) {
  value->type = type_of(result, (doubts & kLate) == 0);
  known(value) = {std::move(result), doubts};
  return value;
}

uint8_t Recorder::doubts_of(const Values& values) const {
  uint8_t doubts = 0;
  for (const Value* value : values) doubts |= value->id() < known_.size() ? known(value).doubts : 0;
  return doubts;
}

void Recorder::declare_size(const std::string& name, int64_t value, IntExpr::Range range) {
  // A symbol is positive, so sizes that derive from an empty one are all taken to be dynamic.
  symbols_[name] = value > 0 ? IntExpr::symbol(name, value, asked_) : IntExpr(value);
  if (range.low <= 0 && range.high == INT64_MAX) return;
  Node* node = builder_.insert(kSizeRange, {}, {});
  node->attributes.push_back({"size", IntExpr::symbol(name)});
  add_range(node, range, 0);
}

IntExpr Recorder::with_symbols(const IntExpr& size, uint8_t& doubts) const {
  return size.substitute([&](const Atom& atom) {
    const IntExpr& symbol = symbols_.at(atom.name);
    doubts |= symbol.is_constant() ? kVaries | kAllDynamic : kVaries;
    return symbol;
  });
}

Value* Recorder::add_input(const std::string& name, const Datum& example, const PartialShape& sizes,
                           IntExpr::Range range) {
  Value* input = builder_.graph.add_input({}, name);
  uint8_t doubts = 0;
  if (example.is<int64_t>()) {
    const int64_t value = example.as<int64_t>();
    add_range(builder_.insert(kSizeRange, {input}, {}), range, INT64_MIN);
    if (value == 0 || value == INT64_MIN) return define(input, value, kVaries | kAllDynamic);
    const IntExpr symbol = IntExpr::symbol(name, std::abs(value), asked_);
    return define(input, value < 0 ? -symbol : symbol, kVaries);
  }
  if (example.is<Opaque>()) return define(input, Opaque(), 0);

  const auto& tensor = example.as<Tensor>();
  Layout layout = Layout::of(tensor);
  const std::optional<Dims> order = tensor.numel() > 0 ? layout.dense_order() : std::nullopt;
  const bool is_row_major = layout.is_row_major();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim]) layout.sizes[dim] = with_symbols(*sizes[dim], doubts);
  }
  if (doubts != 0 && is_row_major) {
    layout = Layout::row_major(layout.sizes);
  } else if (doubts != 0 && order && order->size() == sizes.size()) {
    layout = Layout::dense(layout.sizes, *order);
  }
  const Sym memory = tracer_.input(tensor.dtype(), layout);
  define(input, tensor.provenance.is_conjugate ? memory.conjugate() : memory, doubts);
  fingerprint_.add(arg(input));
  hold(input);

  TensorType declared = input->type.details();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim]) declared.sizes.value()[dim] = sizes[dim];
  }
  if (doubts != 0) declared.strides.reset();
  input->type = Type::tensor(std::move(declared));
  return input;
}

Value* Recorder::add_weight(const std::string& name, const Tensor& tensor) {
  Value* value = builder_.weight(tensor, tensor.sizes().empty() ? "" : name);
  value->name = name;
  fingerprint_.add(arg(value));
  if (name.empty()) fingerprint_.add_elements(tensor);
  return value;
}

Value* Recorder::constant(const Datum& value) {
  Value* result = builder_.constant(value);
  arg(result);
  return result;
}

Value* Recorder::list(const Values& items) {
  Value* result = builder_.list(items);
  Arg items_known = Arg::list(mapped(items, [&](const Value* item) { return arg(item); }));
  known(result) = {std::move(items_known), doubts_of(items)};
  return result;
}

Value* Recorder::make_input(Value* weight) {
  Value* input = builder_.graph.add_input(weight->type, weight->name);
  weight->replace_all_uses_with(input);
  Known same = known(weight);
  known(input) = std::move(same);
  known(weight).root = input;
  hold(input);
  return input;
}

Value* Recorder::root(const Value* tensor) const {
  while (known(tensor).root) tensor = known(tensor).root;
  return const_cast<Value*>(tensor);
}

Node* Recorder::insert(const Call& call) {
  Node* node = builder_.insert(call.kind, call.arguments, std::vector<Type>(call.results));
  node->attributes = call.attributes;
  const std::string_view name = std::string_view(call.kind).substr(call.kind.rfind(':') + 1);
  for (Value* output : node->outputs()) output->name = fmt::format("{}_{}", name, output->id());
  return node;
}

void Recorder::run(const Node& node) {
  asked_->clear();
  const std::vector<Arg> results =
      invoke(tracer_, node, mapped(node.inputs(), [&](const Value* input) { return arg(input); }));
  require<Undecided>(!any_of(results, needs_data), "its results depend on the data");

  uint8_t doubts = doubts_of(node.inputs());
  // A symbol is positive, so a slice that ends at 1 asks nothing, though it may be empty.
  if (!asked_->empty() || (doubts != 0 && node.kind == "aten::slice")) doubts |= kDecided;
  if (doubts != 0 && node.kind.starts_with("aten::squeeze")) doubts |= kRankVaries;
  for (const Guard& guard : *asked_) {
    if (guard.relation == Guard::Relation::kZero) equalities_.push_back(guard);
  }
  for (size_t index = 0; index < results.size(); ++index)
    define(node.outputs()[index], results[index], doubts);
}

void Recorder::find_root(Value* result, const Node& node) {
  const auto shares_memory = [&](const Arg& leaf) {
    return leaf.is<Sym>() && arg(result).any_leaf([&](const Arg& own) {
      return own.is<Sym>() && own.tensor().shares_storage(leaf.tensor());
    });
  };
  for (Value* input : node.inputs()) {
    const bool is_list = input->node()->kind == kListConstruct;
    for (Value* operand : is_list ? input->node()->inputs() : Values{input}) {
      if (!known(result).root && arg(operand).any_leaf(shares_memory)) known(result).root = operand;
    }
  }
  // At other sizes, what has been copied here may be a view.
  if (!known(result).root && varies(result) && copies_if_needed(node))
    known(result).root = node.inputs()[0];
}

Recorder::Outcome Recorder::infer(const Call& call) {
  const Mark before = mark();
  Node* node = insert(call);
  try {
    run(*node);
  } catch (const InternalError&) {
    throw;
  } catch (const Error& error) {
    rewind(before);
    if (dynamic_cast<const Undecided*>(&error)) return {Obstacle::kNeedsData};
    return {dynamic_cast<const Unsupported*>(&error) ? Obstacle::kLacking : Obstacle::kRejected};
  }

  Outcome outcome{.results = node->outputs()};
  const Operator& op = *find_operator(*node);
  for (size_t index = 0; index < call.arguments.size() && op.schema.writes(); ++index) {
    if (!op.schema.arguments.at(index).written) continue;
    Value* target = call.arguments[index];
    const bool is_list = target->node()->kind == kListConstruct;
    for (Value* tensor : is_list ? target->node()->inputs() : Values{target}) {
      if (!arg(tensor).is<Sym>()) continue;
      outcome.written.push_back(root(tensor));
      if (!op.has(kResizes)) continue;
      known(tensor).doubts |= doubts_of(node->outputs());
      known(tensor).rank = nullptr;
      known(tensor).sizes.clear();
    }
  }

  bool acts = op.schema.writes() || op.has(kHasEffect | kRandom);
  bool is_needed = acts;
  for (Value*& result : outcome.results) {
    if (!result->type.holds_tensor()) continue;
    find_root(result, *node);
    const auto is_same = [&](const Value* operand) {
      return arg(operand).is<Sym>() && arg(result).is<Sym>() &&
             arg(operand).tensor().object == arg(result).tensor().object;
    };
    const auto same = std::ranges::find_if(call.arguments, is_same);
    if (same != call.arguments.end() && !copies_if_needed(*node)) {
      result = *same;
      continue;
    }
    is_needed = true;
    const auto views_operand = [&](const Arg& leaf) {
      const auto is_viewed = [&](const Arg& own) {
        return own.is<Sym>() && own.tensor().shares_storage(leaf.tensor());
      };
      return !leaf.is<Sym>() || any_of(call.arguments, [&](const Value* operand) {
        return arg(operand).any_leaf(is_viewed);
      });
    };
    acts |= !known(result).root || (varies(result) && !arg(result).any_leaf(views_operand));
  }

  if (acts) {
    fingerprint_.add_text(call.kind);
    for (const Value* value : call.arguments) fingerprint_.add(arg(value));
    for (const Value* value : outcome.results) fingerprint_.add(arg(value));
  }
  if (is_needed && open_blocks_ == 0) pending_.push_back(node);
  if (!is_needed && !outcome.results.empty() && outcome.results[0]->node() != node) rewind(before);
  return outcome;
}

Values Recorder::add_evaluated(const Call& call, const std::vector<Datum>* results,
                               bool depends_on_data) {
  require<Unsupported>(open_blocks_ == 0, "{} needs data within a branch or a loop", call.kind);
  if (results) answers_.emplace_back(call.kind, mapped(*results, without_memory));
  require<Unsupported>(next_answer_ < answers_.size() && answers_[next_answer_].first == call.kind,
                       "with dynamic sizes, the code calls {} where it did not before", call.kind);
  const std::vector<Datum>& answer = answers_[next_answer_++].second;

  const Node* node = insert(call);
  const bool may_change = depends_on_data || doubts_of(call.arguments) != 0;
  fingerprint_.add_text(call.kind);
  for (const Value* value : call.arguments) fingerprint_.add(arg(value));
  for (size_t index = 0; index < answer.size(); ++index) {
    Value* output = node->outputs().at(index);
    const bool is_late = may_change || !Type::of(answer[index]).holds_tensor();
    Arg result = Arg::from(answer[index], [&](const Datum& leaf) -> Arg {
      return leaf.is<double>() ? Arg(leaf.as<double>()) : Arg(tracer_.constant(leaf.as<Tensor>()));
    });
    define(output, std::move(result), is_late ? kVaries | kAllDynamic | kLate : 0);
    fingerprint_.add(arg(output));
    hold(output);
  }
  return node->outputs();
}

Values Recorder::unpack(Value* list) {
  const size_t count = arg(list).items().size();
  if (varies(list)) {
    const Node* length = builder_.insert("aten::len", {list}, {Kind::kInt});
    run(*length);
    pin(length->output());
  }
  const Node* node = builder_.insert("prim::ListUnpack", {list}, std::vector<Type>(count));
  for (size_t index = 0; index < count; ++index) {
    Value* item = define(node->outputs()[index], arg(list).items()[index], known(list).doubts);
    known(item).is_held = known(list).is_held;
    if (known(list).root) find_root(item, *list->node());
  }
  if (!known(list).is_held && open_blocks_ == 0) pending_.push_back(node);
  return node->outputs();
}

Value* Recorder::define_like(Value* value, const Value* model, uint8_t doubts) {
  const Sym& tensor = arg(model).tensor();
  Layout layout = tensor.layout();
  layout.offset = 0;
  return define(value, tracer_.input(tensor.dtype(), layout), doubts);
}

void Recorder::require_alike(const Values& a, const Values& b) {
  const auto is_alike = [&](const Value* x, const Value* y) {
    return arg(x).is<Sym>() && arg(y).is<Sym>() && (doubts_of({root(x), root(y)}) & kLate) == 0 &&
           arg(x).tensor().dtype() == arg(y).tensor().dtype() &&
           arg(x).tensor().sizes() == arg(y).tensor().sizes();
  };
  require<Unsupported>(std::ranges::equal(a, b, is_alike), "the types differ between two paths");
}

Values Recorder::branch(Value* condition, const GraphBuilder::Body& when_true,
                        const GraphBuilder::Body& when_false) {
  ++open_blocks_;
  const Values results = builder_.branch(condition, when_true, when_false);
  --open_blocks_;
  require<Unsupported>(!results.empty(), "a branch has no results");
  const Node* node = results[0]->node();
  const Values& first = node->blocks()[0]->outputs();
  const Values& second = node->blocks()[1]->outputs();
  require_alike(first, second);
  for (size_t index = 0; index < results.size(); ++index)
    define_like(results[index], first[index], doubts_of({first[index], second[index]}));
  if (open_blocks_ == 0) pending_.push_back(node);
  return results;
}

Values Recorder::loop(const Values& first, const GraphBuilder::Body& goes_on,
                      const GraphBuilder::Body& step) {
  require<Unsupported>(!first.empty(), "a loop carries nothing");
  require_alike(first, first);
  const auto define_all = [&](const Values& values) {
    for (size_t index = 0; index < values.size(); ++index)
      define_like(values[index], first[index], doubts_of(first));
  };
  const Values results = builder_.loop(first, goes_on, [&](const Values& carried) {
    ++open_blocks_;
    define_all(carried);
    Values next = step(carried);
    require_alike(first, next);
    return next;
  });
  --open_blocks_;
  define_all(results);
  if (open_blocks_ == 0) pending_.push_back(results[0]->node());
  return results;
}

Recorder::Mark Recorder::mark() const {
  return {builder_.inserted.size(), pending_.size(), open_blocks_, fingerprint_.state};
}

void Recorder::rewind(const Mark& mark) {
  // A node goes with all within it, and those were inserted after it.
  std::vector<Node*>& nodes = builder_.inserted;
  for (size_t index = nodes.size(); index-- > mark.nodes;) {
    for (const Block* block : nodes[index]->blocks()) block->tail()->clear_inputs();
    nodes[index]->clear_inputs();
  }
  for (; nodes.size() > mark.nodes; nodes.pop_back()) nodes.back()->erase();
  pending_.resize(mark.pending);
  open_blocks_ = mark.open_blocks;
  fingerprint_.state = mark.fingerprint;
}

}  // namespace fuseline
