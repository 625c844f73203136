#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ops/primitive.h"
#include "passes/memory_flow.h"
#include "passes/node_builder.h"

namespace fuseline::passes {
namespace {

using Operand = NodeBuilder::Operand;

/// A list that gets one tensor in each iteration of a loop, and is only joined afterwards.
struct Collection {
  Node* list;
  Node* loop = nullptr;
  Node* append = nullptr;
  Value* item = nullptr;
  std::vector<Node*> joins;
};

Value* appended_by(const Node& node) {
  if (node.inputs().size() != 2 ||
      any_of(node.outputs(), [](const Value* value) { return !value->uses().empty(); }))
    return nullptr;
  if (node.kind == "aten::append") return node.inputs()[1];
  const Node& more = *node.inputs()[1]->node();
  const bool extends = node.kind == "aten::add_" || node.kind == "aten::extend";
  return extends && more.kind == kListConstruct && more.inputs().size() == 1 &&
                 more.output()->uses().size() == 1
             ? more.inputs()[0]
             : nullptr;
}

bool follows(const Node* node, const Node* earlier) {
  while (node && node->owner() != earlier->owner()) node = node->owner()->owner();
  const std::vector<Node*> nodes = earlier->owner()->nodes();
  return node && std::ranges::find(nodes, node) > std::ranges::find(nodes, earlier);
}

std::optional<Collection> match(Node& list) {
  Collection found{&list};
  for (const auto [user, index] : list.output()->uses()) {
    if (index == 0 && !found.append && (found.item = appended_by(*user))) {
      found.append = user;
    } else if (index == 0 && (user->kind == "aten::stack" || user->kind == "aten::cat") &&
               user->inputs().size() == 2) {
      found.joins.push_back(user);
    } else {
      return std::nullopt;
    }
  }
  found.loop = found.append ? found.append->owner()->owner() : nullptr;
  if (!found.loop || found.loop->kind != kLoop || found.loop->owner() != list.owner() ||
      !is_constant(found.loop->inputs()[1], true) ||
      !is_constant(found.append->owner()->outputs()[0], true))
    return std::nullopt;

  const TensorType& type = found.item->type.details();
  const std::optional<Layout> layout = type.layout();
  const auto is_alike = [&](const Value* item) { return item->type == found.item->type; };
  const auto can_join = [&](const Node* join) {
    const Datum* dim = join->inputs()[1]->constant();
    const int64_t rank = layout->rank() + (join->kind == "aten::stack" ? 1 : 0);
    return follows(join, found.loop) && dim && dim->is<int64_t>() && dim->as<int64_t>() >= -rank &&
           dim->as<int64_t>() < rank;
  };
  // The strides of a join of other layouts are a matter of their own.
  const bool is_plain = layout && type.dtype() && (layout->is_row_major() || layout->rank() < 3) &&
                        !layout->is_empty();
  return is_plain && all_of(list.inputs(), is_alike) && all_of(found.joins, can_join)
             ? std::optional(found)
             : std::nullopt;
}

/// A row is a copy, and would not see a later write to its tensor.
bool is_ever_written(MemoryFlow& flow, const Value* item) {
  return any_of(flow.writes, [&](const MemoryFlow::Write& write) {
    return !write.is_of_container && flow.class_of(write.value) == flow.class_of(item->id());
  });
}

/// A symbolic size as that of a tensor before `position`.
std::optional<Operand> size_before(Graph& graph, Node* position, const IntExpr& size) {
  if (size.is_constant()) return size.constant_term();
  for (const Node* node = position; node; node = node->owner()->owner()) {
    std::vector<Node*> earlier = node->owner()->nodes();
    earlier.erase(std::ranges::find(earlier, node), earlier.end());
    earlier.insert(earlier.begin(), node->owner()->head());
    for (const Node* source : earlier) {
      for (Value* value : source->outputs()) {
        const PartialShape sizes = value->type.details().sizes.value_or(PartialShape());
        const auto found = std::ranges::find(sizes, size);
        if (found != sizes.end())
          return NodeBuilder(graph, position)
              .integer("aten::size", {value, int64_t{found - sizes.begin()}});
      }
    }
  }
  return std::nullopt;
}

bool rewrite(Graph& graph, const Collection& found) {
  const NodeBuilder before(graph, found.loop);
  const int64_t given = std::ssize(found.list->inputs());
  std::vector<Operand> sizes(1);
  for (const IntExpr& size : layout_of(*found.item).sizes) {
    const std::optional<Operand> value = size_before(graph, found.loop, size);
    if (!value) return false;
    sizes.push_back(*value);
  }
  Value* count = before.integer("aten::add",
                                {before.integer("prim::max", {found.loop->inputs()[0], 0}), given});
  sizes[0] = count;
  Value* rows = before.tensor(
      "aten::empty", {before.node(kListConstruct, sizes, {Type::list(Type::Kind::kInt)})->output(),
                      info(dtype_of(*found.item)).aten_code});
  const auto write = [&](const NodeBuilder& add, const Operand& row, Value* item) {
    add.tensor("aten::copy_", {add.tensor("aten::select", {rows, 0, row}), item});
  };
  for (int64_t row = 0; row < given; ++row) write(before, row, found.list->inputs()[row]);
  const NodeBuilder inside(graph, found.append);
  write(inside, inside.integer("aten::add", {found.append->owner()->inputs()[0], given}),
        found.item);
  found.append->erase();

  for (Node* join : found.joins) {
    const NodeBuilder add(graph, join);
    const bool is_cat = join->kind == "aten::cat";
    const int64_t dim = wrap_dim(join->inputs()[1]->constant()->as<int64_t>(),
                                 std::ssize(sizes) - (is_cat ? 1 : 0));
    add.node("aten::_assert_scalar", {count, join->kind + " needs at least one tensor"}, {});
    Value* result = add.tensor("aten::movedim", {rows, 0, dim});
    const bool is_free =
        dim == 0 && found.joins.size() == 1 && join->owner() == found.loop->owner();
    if (!is_free) result = add.tensor("aten::clone", {result, 0});
    add.replace_by(is_cat ? add.tensor("aten::flatten", {result, dim, dim + 1}) : result);
  }
  return true;
}

}  // namespace

bool stack_in_place(Graph& graph) {
  std::vector<Collection> collections;
  std::optional<MemoryFlow> flow;
  for (Node* node : graph.body().all_nodes()) {
    const std::optional<Collection> found =
        node->kind == kListConstruct ? match(*node) : std::nullopt;
    if (found && !flow) flow.emplace(graph);
    if (found && flow && !is_ever_written(*flow, found->item)) collections.push_back(*found);
  }
  bool changed = false;
  for (const Collection& collection : collections) {
    // An earlier rewrite may have replaced what this one appends.
    if (const std::optional<Collection> found = match(*collection.list))
      changed |= rewrite(graph, *found);
  }
  if (!collections.empty()) dce(graph);
  return changed;
}

}  // namespace fuseline::passes
