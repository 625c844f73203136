#include <map>

#include "fuseline/support/ranges.h"
#include "ops/notation.h"
#include "passes/primitive_editor.h"
#include "passes/primitive_passes.h"

namespace fuseline::passes {
namespace {

using namespace ops;

/// All results are made at once, so many of them would keep much memory waiting.
constexpr size_t kMaxSiblings = 4;

/// A matrix times a weight, and perhaps plus a bias.
struct Projection {
  Node* product;
  Sym weight;
  std::optional<Sym> bias;
  Value* end;
};

bool is_reshape(const Node& node) {
  if (node.kind != kView) return false;
  const Layout layout = layout_of(*node.output());
  return layout.is_row_major() && layout.numel() == layout_of(*node.inputs()[0]).numel();
}

/// Such a map is free in the matmul's own kernel, which a merged matmul cannot offer.
bool is_mapped_in_order(const Value* value) {
  return any_of(value->uses(), [](const Use& use) {
    const Node& user = *use.user;
    if (user.kind == kView) return is_reshape(user) && is_mapped_in_order(user.output());
    return user.outputs().size() == 1 && Primitive::of(user).kind == Primitive::Kind::kMap;
  });
}

void follow_bias(PrimitiveEditor& editor, Projection& projection) {
  Value* result = projection.end;
  if (editor.is_exposed(result)) return;
  if (sole_user(result) && is_reshape(*sole_user(result))) result = sole_user(result)->output();
  const Node* sum = sole_user(result);
  if (!sum || sum->kind != Primitive{Primitive::Kind::kMap, ScalarOp::kAdd}.node_kind() ||
      sum->inputs()[0] != result || !layout_of(*sum->output()).is_row_major())
    return;

  const Sym addend = editor.read(sum->inputs()[1]);
  if (addend.rank() == 0 || addend.size(-1) != projection.weight.size(1)) return;
  for (int64_t dim = 0; dim < addend.rank() - 1; ++dim) {
    if (addend.size(dim) != 1 && addend.layout().strides[dim] != 0) return;
  }
  const Sym bias =
      addend.view({{addend.size(-1)}, {addend.layout().strides.back()}, addend.layout().offset});
  if (!PrimitiveEditor::is_weight(bias)) return;
  projection.bias = bias;
  projection.end = sum->output();
}

std::optional<Projection> as_projection(PrimitiveEditor& editor, Node* node) {
  if (!is_kind(*node, Primitive::Kind::kMatmul)) return std::nullopt;
  Projection projection{node, editor.read(node->inputs()[1]), std::nullopt, node->output()};
  if (projection.weight.rank() != 2 || !PrimitiveEditor::is_weight(projection.weight) ||
      projection.weight.dtype() != dtype_of(*node->output()) ||
      dtype_of(*node->inputs()[0]) != dtype_of(*node->output()) ||
      layout_of(*node->output()).is_surely_empty())
    return std::nullopt;
  follow_bias(editor, projection);
  if (editor.is_exposed(projection.end) || is_mapped_in_order(projection.end)) return std::nullopt;
  return projection;
}

void merge(PrimitiveEditor& editor, const std::vector<Projection>& siblings) {
  editor.move_to(siblings[0].product);
  const Sym left = editor.read(siblings[0].product->inputs()[0]);

  // The weights are joined as they are packed, which spares a copy of them.
  const Sym right = concatenate(
      mapped(siblings, [&](const Projection& one) { return editor.unfolded(one.weight); }), 1);
  Sym all = editor.emit({Primitive::Kind::kMatmul}, {left, right}, left.dtype(),
                        Layout::row_major({left.size(0), right.size(1)}));
  if (any_of(siblings, [](const Projection& one) { return one.bias.has_value(); })) {
    const auto biases = mapped(siblings, [&](const Projection& one) {
      return one.bias ? *one.bias : all.like(-0.0).expand({one.weight.size(1)});
    });
    all = all + concatenate(biases, 0);
  }

  // The first comes last, since it may be the node that the editor stands at.
  IntExpr end = right.size(1);
  for (auto one = siblings.rbegin(); one != siblings.rend(); ++one) {
    end += -one->weight.size(1);
    editor.replace(one->end,
                   all.narrow(1, end, one->weight.size(1)).reshape(layout_of(*one->end).sizes));
  }
}

}  // namespace

bool merge_matmuls(Graph& graph) {
  PrimitiveEditor editor(graph);
  std::vector<std::vector<Projection>> groups;
  std::map<const Value*, size_t> open;
  for (Node* node : graph.nodes()) {
    const std::optional<Projection> projection = as_projection(editor, node);
    if (!projection) continue;
    size_t& group = open.try_emplace(node->inputs()[0], groups.size()).first->second;
    if (group < groups.size() && groups[group].size() == kMaxSiblings) group = groups.size();
    if (group == groups.size()) groups.emplace_back();
    groups[group].push_back(*projection);
  }
  std::erase_if(groups, [](const auto& group) { return group.size() < 2; });
  for (const std::vector<Projection>& group : groups) merge(editor, group);
  if (!groups.empty()) dce(graph);
  return !groups.empty();
}

}  // namespace fuseline::passes
