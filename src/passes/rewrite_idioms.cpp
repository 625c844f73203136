#include <unordered_map>

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "passes/alias_analysis.h"
#include "passes/node_builder.h"

namespace fuseline::passes {
namespace {

/// `x.unbind(d)[i]` is `x.select(d, i)`, as long as neither the list nor `x` changes its shape.
bool select_items(Graph& graph, Node& unbind) {
  const auto is_query = [](const Use& use) {
    const Node& user = *use.user;
    return use.index == 0 && user.outputs().size() == 1 &&
           ((user.kind == "aten::__getitem__" && user.inputs().size() == 2) ||
            user.kind == "aten::len");
  };
  if (unbind.inputs().size() != 2 || unbind.outputs().size() != 1 ||
      unbind.output()->uses().empty() || !all_of(unbind.output()->uses(), is_query))
    return false;
  Value* tensor = unbind.inputs()[0];
  Value* dim = unbind.inputs()[1];
  for (const Use& use : std::vector(unbind.output()->uses())) {
    const NodeBuilder add(graph, use.user);
    add.replace_by(use.user->kind == "aten::len"
                       ? add.integer("aten::size", {tensor, dim})
                       : add.tensor("aten::select", {tensor, dim, use.user->inputs()[1]}));
  }
  unbind.erase();
  return true;
}

/// What `next` adds to `value`, if that is a constant; else 0.
int64_t step_between(const Value* value, const Value* next) {
  const Node& node = *next->node();
  if ((node.kind != "aten::add" && node.kind != "aten::sub") || node.inputs().size() != 2 ||
      node.inputs()[0] != value)
    return 0;
  const Datum* step = node.inputs()[1]->constant();
  if (!step || !step->is<int64_t>() || step->identical(INT64_MIN)) return 0;
  return node.kind == "aten::add" ? step->as<int64_t>() : -step->as<int64_t>();
}

/// Whether the body's `inner` is `outer` in each iteration. TorchScript repeats a condition's code.
bool is_repeated(const Value* outer, const Value* inner, const Block& body) {
  if (outer == inner) return !is_defined_in(inner, &body);
  if (outer->constant()) return is_constant(inner, *outer->constant());
  const Node& first = *outer->node();
  const Node& second = *inner->node();
  const bool is_size =
      first.kind == "aten::size" ||
      (first.kind == "aten::len" && first.inputs().at(0)->type.is(Type::Kind::kTensor));
  return is_size && first.kind == second.kind &&
         std::ranges::equal(first.inputs(), second.inputs(), [&](const Value* a, const Value* b) {
           return a == b ? !is_defined_in(a, &body)
                         : a->constant() && is_constant(b, *a->constant());
         });
}

/// `while i < n: ...; i += 1` gets a number of iterations, and `i` follows from the counter.
bool count_iterations(Graph& graph, Node& loop) {
  const Block& body = *loop.blocks()[0];
  const Node& first = *loop.inputs()[1]->node();
  const Node& again = *body.outputs()[0]->node();
  const bool rises = first.kind == "aten::lt" || first.kind == "aten::le";
  if (!is_constant(loop.inputs()[0], INT64_MAX) || first.kind != again.kind ||
      (!rises && first.kind != "aten::gt" && first.kind != "aten::ge") ||
      first.inputs().size() != 2 || again.inputs().size() != 2 ||
      !all_of(first.inputs(),
              [](const Value* input) { return input->type.is(Type::Kind::kInt); }) ||
      !is_repeated(first.inputs()[1], again.inputs()[1], body))
    return false;

  for (size_t index = 1; index < body.inputs().size(); ++index) {
    Value* start = loop.inputs()[index + 1];
    Value* variable = body.inputs()[index];
    const int64_t step = step_between(variable, body.outputs()[index]);
    if (start != first.inputs()[0] || body.outputs()[index] != again.inputs()[0] || step == 0 ||
        (step > 0) != rises)
      continue;
    const NodeBuilder before(graph, &loop);
    Value* end = first.inputs()[1];
    if (first.kind.ends_with('e')) end = before.integer("aten::add", {end, rises ? 1 : -1});
    loop.set_input(0, before.integer("aten::__range_length", {start, end, step}));
    loop.set_input(1, before.value_of(true));
    body.tail()->set_input(0, loop.inputs()[1]);
    variable->replace_all_uses_with(
        NodeBuilder(graph, body.nodes().front())
            .integer("aten::__derive_index", {body.inputs()[0], start, step}));
    return true;
  }
  return false;
}

/// Gives the int within each tensor that the tracer made of sizes.
class Unwrapper {
 public:
  explicit Unwrapper(Graph& graph) : graph_(graph) {}

  bool visit(Node& node) {
    const std::vector<Value*>& inputs = node.inputs();
    if (inputs.empty() || node.outputs().size() != 1) return false;
    if (node.kind == "prim::NumToTensor" && inputs[0]->type.is(Type::Kind::kInt))
      integers_[node.output()] = inputs[0];
    if (!any_of(inputs, [&](const Value* input) { return integers_.contains(input); }))
      return false;

    const NodeBuilder add(graph_, &node);
    if (node.kind == "aten::Int" || node.kind == "aten::ScalarImplicit") {
      add.replace_by(integers_.at(inputs[0]));
      return true;
    }
    const bool has_unit_alpha = inputs.size() == 3 && is_constant(inputs[2], 1);
    std::string_view kind;
    if ((node.kind == "aten::add" || node.kind == "aten::sub") && has_unit_alpha) kind = node.kind;
    if ((node.kind == "aten::mul" || node.kind == "aten::remainder") && inputs.size() == 2)
      kind = node.kind;
    if ((node.kind == "aten::floor_divide" && inputs.size() == 2) ||
        (node.kind == "aten::div" && inputs.size() == 3 && is_constant(inputs[2], "floor")))
      kind = "aten::floordiv";
    const auto left = kind.empty() ? std::nullopt : integer_of(inputs[0]);
    const auto right = left ? integer_of(inputs[1]) : std::nullopt;
    if (left && right) integers_[node.output()] = add.integer(kind, {*left, *right});
    return false;
  }

 private:
  std::optional<NodeBuilder::Operand> integer_of(Value* value) const {
    if (const auto found = integers_.find(value); found != integers_.end()) return found->second;
    if (value->type.is(Type::Kind::kInt)) return value;
    const Datum* constant = value->constant();
    if (!constant || !constant->is<Tensor>()) return std::nullopt;
    const auto& tensor = constant->as<Tensor>();
    if (tensor.dtype() != DType::kInt64 || !tensor.sizes().empty()) return std::nullopt;
    return tensor.at(0).integer();
  }

  Graph& graph_;
  std::unordered_map<const Value*, Value*> integers_;
};

}  // namespace

bool rewrite_idioms(Graph& graph) {
  const std::vector<Node*> nodes = graph.body().all_nodes();
  const bool resizes =
      any_of(nodes, [](const Node* node) { return effects_of(*node).has(kResizes); });
  const AliasAnalysis aliases(graph);
  const auto is_written = [&](const Value* value) {
    return value->type.is(Type::Kind::kTensor) && aliases.may_be_written(value);
  };

  Unwrapper unwrapper(graph);
  bool changed = false;
  for (Node* node : nodes) {
    if (!node->owner()) continue;
    if (node->kind == "aten::unbind") {
      changed |= !resizes && select_items(graph, *node);
    } else if (node->kind == kLoop) {
      changed |= !resizes && count_iterations(graph, *node);
    } else if (!any_of(node->inputs(), is_written)) {
      changed |= unwrapper.visit(*node);
    }
  }
  if (changed) dce(graph);
  return changed;
}

}  // namespace fuseline::passes
