#include "fuseline/passes/passes.h"
#include "passes/node_builder.h"

namespace fuseline::passes {

bool sort_before_unique(Graph& graph) {
  bool changed = false;
  for (Node* unique : graph.body().all_nodes()) {
    const std::vector<Value*> given = unique->inputs();
    if (unique->kind != "aten::_unique2" || given.size() != 4 || unique->outputs().size() != 3 ||
        !given[2]->constant())
      continue;
    const NodeBuilder add(graph, unique);
    const Type tensor = Type::tensor();
    Value* flat = add.tensor("aten::ravel", {given[0]});
    const Node* sort = add.node("aten::sort", {flat, true, int64_t{0}, false}, {tensor, tensor});
    const Node* runs = add.node("aten::unique_consecutive",
                                {sort->outputs()[0], given[2], given[3]}, {tensor, tensor, tensor});

    std::vector<Value*> results = runs->outputs();
    if (!is_constant(given[2], false)) {
      Value* inverse =
          add.tensor("aten::scatter", {results[1], int64_t{0}, sort->outputs()[1], results[1]});
      results[1] = add.tensor("aten::view_as", {inverse, given[0]});
    }
    for (size_t index = 0; index < results.size(); ++index)
      unique->outputs()[index]->replace_all_uses_with(results[index]);
    unique->erase();
    changed = true;
  }
  return changed;
}

}  // namespace fuseline::passes
