#include "narrow/narrow.h"
#include "passes/primitive_editor.h"

namespace fuseline::backend {
namespace {

/// The fastest row that multiplies any values of these dtypes, or null.
const DotProduct* row_for(const Target& target, DType left, DType right, DType sums) {
  for (const DotProduct& dot : target.dot_products) {
    const bool holds_left =
        is_floating(left) ? left == dot.left : promote_types(left, dot.left) == dot.left;
    if (holds_left && dot.right == right && dot.sums == sums && !dot.needs_bounded_weights)
      return &dot;
  }
  return nullptr;
}

}  // namespace

bool use_dot_products(Graph& primitives, const Target& target, bool exact) {
  return rewrite_gemms(primitives, [&](PrimitiveEditor& editor, const Node& node) -> std::optional<Sym> {
    const Value* left = node.inputs()[0];
    const Node& cast = *root_of(left)->node();
    const Sym weights = editor.read(node.inputs()[1]);
    if (!is_kind(node, Primitive::Kind::kMatmul) ||
        cast.kind != Primitive{Primitive::Kind::kMap}.node_kind() ||
        editor.is_exposed(cast.output()) || !PrimitiveEditor::is_weight(weights) ||
        editor.is_written(root_of(cast.inputs()[0])))
      return std::nullopt;

    const DType sums = dtype_of(*node.output());
    const std::optional<Sym> source =
        PrimitiveEditor::view_like(left, editor.read(cast.inputs()[0]));
    const DotProduct* dot =
        source ? row_for(target, source->dtype(), weights.dtype(), sums) : nullptr;
    if (!dot || dtype_of(*left) != sums || (exact && is_floating(sums))) return std::nullopt;

    const Sym rows = PrimitiveEditor::is_weight(*source) ? editor.unfolded(*source) : *source;
    return editor.emit(Primitive::of(node), {rows.to(dot->left), editor.unfolded(weights)}, sums,
                       layout_of(*node.output()));
  });
}

}  // namespace fuseline::backend
