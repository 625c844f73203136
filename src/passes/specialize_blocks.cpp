// Branches and loops. See `specializer.h`.

#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "passes/specializer.h"

namespace fuseline::passes {
namespace {

using Change = Specializer::Lessons::Change;
using Form = Specializer::Lessons::Form;

/// A loop with tensor work is unrolled up to the first number of iterations, or up to the second if
/// its body would else leave types unknown.
constexpr int64_t kShortLoop = 8;
constexpr int64_t kLongestUnrolled = 32;

/// The most that one loop may take to unroll, with those inside it: visits, and tensor operators.
constexpr int64_t kMostUnrolledSteps = 100'000;
constexpr int64_t kMostUnrolledNodes = 4'000;

std::optional<bool> truth_of(const Arg& condition) {
  return condition.is_constant() ? std::optional(condition.integer() != 0) : std::nullopt;
}

/// Whether `iteration` is below `iterations`, if that can be told.
std::optional<bool> is_below(int64_t iteration, const Arg& iterations) {
  try {
    return decide_less(iteration, iterations.integer());
  } catch (const Undecided&) {
    return std::nullopt;
  }
}

bool always_raises(const Block& block) {
  return any_of(block.nodes(), [](const Node* node) { return node->kind == kRaise; });
}

bool has_tensor_work(const Block& block) {
  return any_of(block.all_nodes(), [](const Node* node) {
    return node->kind != kConstant && node->blocks().empty() &&
           !effects_of(*node).has(kMovesItems) &&
           any_of(node->outputs(), [](const Value* output) { return output->type.holds_tensor(); });
  });
}

/// TorchScript fills the outputs that an early exit skips with values that are never read.
const Arg* if_defined(const Arg* value, const Type& declared) {
  return value && value->is<None>() && !declared.admits(Type::Kind::kNone) ? nullptr : value;
}

bool is_same(const Arg& a, const Arg& b) {
  if (a.is<Unknown>() || b.is<Unknown>())
    return a.is<Unknown>() && b.is<Unknown>() && a.unknown() == b.unknown();
  if (a.kind() != b.kind()) return false;
  if (a.is_tuple()) return std::ranges::equal(a.items(), b.items(), is_same);
  if (a.is_sequence()) return &a.items() == &b.items();
  if (a.is<Sym>()) return &a.tensor() == &b.tensor();
  if (a.is_constant() || b.is_constant())
    return a.is_constant() && b.is_constant() && a.constant().identical(b.constant());
  if (a.is<IntExpr>()) return a.integer() == b.integer();
  return a.is<Element>() ? a.element().shares_storage(b.element())
                         : a.real().traced.value().shares_storage(b.real().traced.value());
}

bool is_alike(const Sym& a, const Sym& b) {
  try {
    if (a.dtype() != b.dtype() || !decide_equal(a.sizes(), b.sizes())) return false;
    for (int64_t dim = 0; dim < a.rank() && !a.layout().is_empty(); ++dim) {
      if (a.size(dim) != 1 && !decide_equal(a.layout().strides[dim], b.layout().strides[dim]))
        return false;
    }
    return true;
  } catch (const Undecided&) {
    return false;
  }
}

/// The most that can be said of a value that is `a` or `b`.
Type common_type(const Arg& a, const Arg& b, const Type& declared) {
  if (a.is<Sym>() && b.is<Sym>() && is_alike(a.tensor(), b.tensor())) return a.type();
  const bool is_plain =
      !a.is_sequence() && !a.is<Unknown>() && !b.is<Unknown>() && a.kind() == b.kind();
  return is_plain ? a.erased_type() : declared.erased();
}

}  // namespace

bool Specializer::is_visible(const Arg& container) const {
  const auto origin = origins_.find(&container.items());
  const Residual::Scope* scope = origin == origins_.end() ? nullptr : residual_.scope();
  while (scope && scope != origin->second.scope) scope = scope->outer;
  return scope != nullptr;
}

/// Whether a container can give way to a new one, whose items are merged one by one. One that is
/// written can only if a branch has made it, and nothing else refers to it.
bool Specializer::can_merge_items(const Arg& container, bool shares) {
  return !may_be_written(container) ||
         (shares && !is_visible(container) && merged_.insert(&container.items()).second);
}

/// A value that stands for either of `sources`, with new outputs of `node` for the leaves in which
/// they differ; or for all of them, unless it `shares` what is equal.
Arg Specializer::merge(Sources sources, const Type& declared, bool shares, Node* node,
                       std::vector<Merge>& merges, const std::string& name) {
  for (const Arg*& source : sources) source = if_defined(source, declared);
  if (!sources[0] && !sources[1]) return {};
  const Arg& a = *(sources[0] ? sources[0] : sources[1]);
  const Arg& b = *(sources[1] ? sources[1] : sources[0]);

  if (shares && is_same(a, b) && (a.is_sequence() ? is_visible(a) : residual_.has(a))) return a;
  if (a.is_sequence() && b.is_sequence() && a.kind() == b.kind() &&
      a.items().size() == b.items().size() && can_merge_items(a, shares) &&
      (&a == &b || can_merge_items(b, shares))) {
    Args items;
    for (size_t index = 0; index < a.items().size(); ++index) {
      const auto item = [&](const Arg* source) {
        return source ? &source->items()[index] : nullptr;
      };
      items.push_back(merge({item(sources[0]), item(sources[1])}, element_type(declared, index),
                            shares, node, merges, name));
    }
    return Arg::container(a.kind(), std::move(items));
  }

  Value* value = residual_.graph().add_result(node, common_type(a, b, declared), name);
  merges.push_back({{sources[0] ? a : Arg(), sources[1] ? b : Arg()}, value->type});
  if (a.is<Unknown>() || b.is<Unknown>()) return Unknown{value};
  Arg result = any_value_of(value);
  residual_.bind(result, value);
  if (result.is<Sym>()) residual_.entry_of(result).first->is_shared = true;
  return result;
}

bool Specializer::run_if(const Node& node) {
  const Arg condition = values_[node.inputs()[0]->id()];
  const auto take = [&](size_t side) {
    const Outcome outcome = run(*node.blocks()[side]);
    for (size_t index = 0; outcome && index < outcome->size(); ++index)
      define(node.outputs()[index], (*outcome)[index]);
    return outcome.has_value();
  };
  if (const std::optional<bool> truth = truth_of(condition)) return take(*truth ? 0 : 1);

  Graph& graph = residual_.graph();
  Node* branch = residual_.copy(node, {residual_.value_of(condition, Type::Kind::kBool)});
  Residual::Scope scopes[] = {{graph.add_block(branch)}, {graph.add_block(branch)}};
  Outcome outcomes[2];
  const size_t first = always_raises(*node.blocks()[1]) ? 1 : 0;
  for (const size_t side : {first, 1 - first}) {
    // What only a check guards goes on outside it.
    if (side != first && !outcomes[first]) return take(side);
    const Residual::Within within(residual_, scopes[side]);
    outcomes[side] = run(*node.blocks()[side]);
  }

  std::vector<Merge> merges;
  Args results;
  for (size_t index = 0; index < node.outputs().size(); ++index) {
    const Value* output = node.outputs()[index];
    const Sources sources{outcomes[0] ? &(*outcomes[0])[index] : nullptr,
                          outcomes[1] ? &(*outcomes[1])[index] : nullptr};
    const bool is_condition =
        sources[0] && sources[1] && is_same(*sources[0], true) && is_same(*sources[1], false);
    results.push_back(is_condition
                          ? condition
                          : merge(sources, output->type, true, branch, merges, output->name));
  }
  for (const size_t side : {0, 1}) {
    const Residual::Within within(residual_, scopes[side]);
    for (const Merge& each : merges)
      scopes[side].block->add_output(hand_over(each.sources[side], each.type));
  }
  for (size_t index = 0; index < results.size(); ++index)
    define(node.outputs()[index], results[index]);
  return true;
}

bool Specializer::run_loop(const Node& node) {
  const Args arguments = read(node.inputs());
  const Arg& iterations = arguments[0];
  Args state(arguments.begin() + 1, arguments.end());
  Form& form = lessons_.loops[&node].form;
  if (is_exhausted()) form = Form::kRolled;

  const bool is_counted = iterations.is_constant() && truth_of(state[0]);
  const int64_t count = is_counted ? iterations.integer().constant_term() : 0;
  const bool is_idle = truth_of(state[0]) == false || is_below(0, iterations) == false;
  const bool is_short = is_counted && (count <= kShortLoop || count == INT64_MAX ||
                                       !has_tensor_work(*node.blocks()[0]));
  if (!is_idle &&
      (form == Form::kRolled || !is_counted || (form == Form::kUndecided && !is_short))) {
    const bool may_unroll = form == Form::kUndecided && is_counted && count <= kLongestUnrolled;
    const int64_t unknowns = unknowns_;
    try {
      roll(node, arguments);
      if (!may_unroll || unknowns == unknowns_) return true;
    } catch (const Restart& restart) {
      if (!may_unroll || !restart.container) throw;
    }
    form = Form::kUnrolled;
    throw Restart();
  }

  if (!is_idle && !unroll(node, state)) return false;
  for (size_t index = 0; index < node.outputs().size(); ++index)
    define(node.outputs()[index], state[index + 1]);
  return true;
}

/// `state` is the condition, and then the carried values. Returns false if an iteration always
/// raises.
bool Specializer::unroll(const Node& node, Args& state) {
  const Block& body = *node.blocks()[0];
  const int64_t iterations = values_[node.inputs()[0]->id()].integer().constant_term();
  const auto give_up = [&](const Node* loop) {
    lessons_.loops[loop].form = Form::kRolled;
    throw Restart();
  };
  if (!unrolling_)
    std::tie(unrolling_, steps_before_, nodes_before_) =
        std::tuple(&node, lessons_.steps, tensor_nodes_);

  const int64_t nodes = tensor_nodes_;
  bool returns = true;
  for (int64_t iteration = 0; returns && iteration < iterations && truth_of(state[0]) != false;
       ++iteration) {
    const int64_t most = iterations == INT64_MAX || lessons_.loops[&node].form == Form::kUnrolled
                             ? kLongestUnrolled
                             : kShortLoop;
    if (!truth_of(state[0]) || (iteration >= most && tensor_nodes_ > nodes)) give_up(&node);
    if (++lessons_.steps - steps_before_ > kMostUnrolledSteps ||
        tensor_nodes_ - nodes_before_ > kMostUnrolledNodes)
      give_up(unrolling_);
    state[0] = iteration;
    for (size_t index = 0; index < state.size(); ++index)
      define(body.inputs()[index], state[index]);
    const Outcome outcome = run(body);
    returns = outcome.has_value();
    if (returns) state = *outcome;
  }
  if (unrolling_ == &node) unrolling_ = nullptr;
  return returns;
}

/// Tries the body until it hands on values of the types that it was given.
void Specializer::roll(const Node& node, const Args& arguments) {
  std::vector<Change>& carried = lessons_.loops[&node].carried;
  carried.resize(node.outputs().size());
  if (is_exhausted()) std::ranges::fill(carried, Change::kType);
  Args examples(arguments.begin() + 2, arguments.end());
  const std::vector<Value*> limits{residual_.value_of(arguments[0], Type::Kind::kInt),
                                   residual_.value_of(arguments[1], Type::Kind::kBool)};
  const int64_t unknowns = unknowns_;
  while (true) {
    Node* loop = residual_.copy(node, limits);
    if (try_to_roll(node, arguments, examples, loop)) return;
    loop->erase();
    unknowns_ = unknowns;
  }
}

bool Specializer::try_to_roll(const Node& node, const Args& arguments, Args& examples, Node* loop) {
  Graph& graph = residual_.graph();
  const Block& body = *node.blocks()[0];
  std::vector<Change>& carried = lessons_.loops[&node].carried;
  const auto merge_carried = [&](size_t index, const Arg& a, const Arg& b, Node* owner,
                                 std::vector<Merge>& merges) {
    const std::string& name = body.inputs()[index + 1]->name;
    if (carried[index] == Change::kNone) return a;
    const Type& declared = body.inputs()[index + 1]->type;
    if (carried[index] == Change::kValue)
      return merge({&a, &b}, declared, false, owner, merges, name);
    Value* value = graph.add_result(owner, declared.erased(), name);
    merges.push_back({{a, b}, value->type});
    ++unknowns_;
    return Arg(Unknown{value});
  };

  Residual::Scope scope{graph.add_block(loop)};
  std::vector<Merge> entries;
  Args inside;
  bool is_stable = true;
  {
    const Residual::Within within(residual_, scope);
    const Arg counter = runtime_symbol(
        tracer_.symbols++, arguments[0].is<Unknown>() ? INT64_MAX : arguments[0].integer());
    define(body.inputs()[0], counter,
           graph.add_result(scope.block->head(), Type::Kind::kInt, body.inputs()[0]->name));
    for (size_t index = 0; index < carried.size(); ++index) {
      inside.push_back(merge_carried(index, arguments[index + 2], examples[index],
                                     scope.block->head(), entries));
    }
  }
  residual_.position = loop;
  for (const Merge& entry : entries) loop->add_input(hand_over(entry.sources[0], entry.type));
  residual_.position = nullptr;
  {
    const Residual::Within within(residual_, scope);
    for (size_t index = 0; index < carried.size(); ++index)
      define(body.inputs()[index + 1], inside[index]);
    const Args after = run(body).value_or(Args(carried.size() + 1));
    scope.block->add_output(
        residual_.value_of(after[0].is<None>() ? Arg(false) : after[0], Type::Kind::kBool));

    Node* scratch = graph.create(kLoop);
    for (size_t index = 0; index < carried.size(); ++index) {
      const Arg& next = after[index + 1];
      std::vector<Merge> exits;
      bool fits =
          !if_defined(&next, body.inputs()[index + 1]->type) || is_same(inside[index], next);
      if (carried[index] != Change::kNone) {
        std::vector<Merge> own;
        merge_carried(index, inside[index], inside[index], scratch, own);
        merge_carried(index, inside[index], next, scratch, exits);
        fits = std::ranges::equal(own, exits, {}, &Merge::type, &Merge::type);
      }
      for (const Merge& exit : is_stable&& fits ? exits : std::vector<Merge>())
        scope.block->add_output(hand_over(exit.sources[1], exit.type));
      if (fits) continue;
      // A value that starts undefined gets a first type; any other has had its chance.
      const bool is_first = carried[index] == Change::kNone || inside[index].is<None>();
      carried[index] = is_first ? Change::kValue : Change::kType;
      examples[index] = next;
      is_stable = false;
    }
  }
  if (!is_stable) return false;

  std::vector<Merge> results;
  for (size_t index = 0; index < carried.size(); ++index)
    define(node.outputs()[index],
           merge_carried(index, inside[index], inside[index], loop, results));
  return true;
}

}  // namespace fuseline::passes
