#include "passes/primitive_editor.h"
#include "passes/primitive_passes.h"

namespace fuseline::passes {
namespace {

/// A matrix of more rows than this reuses its right operand well enough by itself.
constexpr int64_t kMaxRows = 8;

/// `layout` as `[..., heads / group, group, rows, columns]`.
Layout in_groups(Layout layout, int64_t group) {
  layout.sizes.insert(layout.sizes.end() - 3, floor_div(layout.sizes.end()[-3], group));
  layout.strides.insert(layout.strides.end() - 3, layout.strides.end()[-3] * group);
  layout.sizes.end()[-3] = group;
  return layout;
}

/// The distinct matrices of `operand`, if each stands for a run of neighbours in the batch.
std::optional<Sym> distinct_matrices(PrimitiveEditor& editor, Value* operand) {
  const Sym right = editor.read(operand);
  if (right.layout().strides.end()[-3] == 0) return right.narrow(right.rank() - 3, 0, 1);

  const Node* copy = made_by(operand, ScalarOp::kCast);
  if (!copy || editor.is_written(copy->output()) || editor.is_written(root_of(copy->inputs()[0])))
    return std::nullopt;
  const Sym source = editor.read(copy->inputs()[0]);
  if (source.dtype() != right.dtype()) return std::nullopt;
  for (int64_t dim = 0; dim < source.rank(); ++dim) {
    if (source.layout().strides[dim] != 0 || !source.size(dim).is_constant()) continue;
    const int64_t group = source.size(dim).constant_term();
    if (group < 2 || floor_mod(right.size(-3), group) != 0) continue;
    const std::optional<Sym> groups =
        PrimitiveEditor::view_like(operand, source, in_groups(right.layout(), group));
    if (groups && groups->layout().strides.end()[-3] == 0) return groups->drop({right.rank() - 2});
  }
  return std::nullopt;
}

}  // namespace

bool stack_grouped_heads(Graph& graph) {
  return rewrite_gemms(graph, [](PrimitiveEditor& editor, const Node& node) -> std::optional<Sym> {
    const Layout layout = layout_of(*node.output());
    if (!is_kind(node, Primitive::Kind::kMatmul) || node.inputs().size() != 2 ||
        layout.rank() < 3 || layout.is_surely_empty() || root_of(node.inputs()[1])->constant())
      return std::nullopt;
    const IntExpr heads = layout.sizes.end()[-3];
    const IntExpr rows = layout.sizes.end()[-2];
    if (!heads.is_constant() || heads == 1 || !rows.is_constant() || rows.range().high > kMaxRows)
      return std::nullopt;
    const std::optional<Sym> right = distinct_matrices(editor, node.inputs()[1]);
    if (!right) return std::nullopt;

    const auto stacked = [&](Shape sizes) {
      sizes.end()[-3] = right->size(-3);
      sizes.end()[-2] = floor_div(heads, right->size(-3)) * rows;
      return sizes;
    };
    const Sym left = editor.read(node.inputs()[0]);
    return editor
        .emit(Primitive::of(node), {left.reshape(stacked(left.sizes())), *right},
              dtype_of(*node.output()), Layout::row_major(stacked(layout.sizes)))
        .reshape(layout.sizes);
  });
}

}  // namespace fuseline::passes
