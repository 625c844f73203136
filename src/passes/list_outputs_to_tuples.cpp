#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "passes/effects.h"

namespace fuseline::passes {
namespace {

bool cannot_hold_a_list(const Value* value) {
  const Type& type = value->type;
  return type.elements().empty() && !type.is(Type::Kind::kUntyped) && !type.is(Type::Kind::kOther);
}

/// Whether `list` still has the items that it was made with when the graph returns: no user writes
/// to it, or hands it on to where another could.
bool keeps_its_items(const Graph& graph, const Value& list) {
  return all_of(list.uses(), [&](const Use& use) {
    const Node& user = *use.user;
    if (&user == user.owner()->tail()) return &user == graph.body().tail();
    return !has_effects(user) && all_of(user.outputs(), cannot_hold_a_list);
  });
}

}  // namespace

bool list_outputs_to_tuples(Graph& graph) {
  bool changed = false;
  Node* tail = graph.body().tail();
  for (size_t index = 0; index < graph.outputs().size(); ++index) {
    Value* list = graph.outputs()[index];
    Node* maker = list->node();
    const Datum* constant = list->constant();
    const bool is_constant = constant && constant->is<List>();
    if ((maker->kind != kListConstruct && !is_constant) || !keeps_its_items(graph, *list)) continue;

    const Type type =
        Type::tuple(mapped(maker->inputs(), [](const Value* item) { return item->type; }));
    Node* tuple = is_constant ? graph.create_constant(Tuple{*constant->items()})
                              : graph.create("prim::TupleConstruct", maker->inputs(), {type});
    tuple->source = maker->source;
    tuple->output()->name = list->name;
    tail->set_input(index, tuple->insert_before(tail)->output());
    if (list->uses().empty()) maker->erase();
    changed = true;
  }
  return changed;
}

}  // namespace fuseline::passes
