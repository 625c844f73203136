#include "fuseline/support/ranges.h"
#include "ops/notation.h"
#include "passes/primitive_editor.h"
#include "passes/primitive_passes.h"

namespace fuseline::passes {
namespace {

using namespace ops;

bool is_all_zeros(const Sym& x) {
  if (!PrimitiveEditor::is_weight(x)) return is_literal(x, 0);
  return all_of(PrimitiveEditor::elements_of(x).extent().values(),
                [](const Scalar& element) { return element.real() == 0; });
}

/// The stored weights of which `value` is an exact conversion, laid out as `value` is.
std::optional<Sym> stored_weights(PrimitiveEditor& editor, const Value* value) {
  // A zero point that is 0 changes nothing.
  if (const Node* difference = made_by(value, ScalarOp::kSub)) {
    const std::optional<Sym> stored = stored_weights(editor, difference->inputs()[0]);
    if (!stored || editor.is_exposed(difference->output()) ||
        !is_all_zeros(editor.read(difference->inputs()[1])))
      return std::nullopt;
    return PrimitiveEditor::view_like(value, *stored);
  }
  const Node* cast = made_by(value, ScalarOp::kCast);
  if (!cast || editor.is_exposed(cast->output())) return std::nullopt;
  const std::optional<Sym> source =
      PrimitiveEditor::view_like(value, editor.read(cast->inputs()[0]));
  if (!source || source->storage().tensor.address() == nullptr ||
      source->dtype() == dtype_of(*value))
    return std::nullopt;
  const bool is_exact = widens_to(source->dtype(), computation_dtype(dtype_of(*value))) &&
                        (!is_half(dtype_of(*value)) || size_of(source->dtype()) == 1);
  return is_exact ? source : std::nullopt;
}

Sym with_weights(PrimitiveEditor& editor, const Node& node, const Sym& weights) {
  return editor.emit(Primitive::of(node), {editor.read(node.inputs()[0]), editor.unfolded(weights)},
                     dtype_of(*node.output()), layout_of(*node.output()));
}

/// `scale` has the sizes of the node's weights. This gives it sizes that broadcast against the
/// node's result, if it has one element for each output.
std::optional<Sym> as_output_scale(const Node& node, const Sym& scale) {
  const bool is_matmul = is_kind(node, Primitive::Kind::kMatmul);
  const int64_t own = is_matmul ? scale.rank() - 1 : 0;
  for (int64_t dim = 0; dim < scale.rank(); ++dim) {
    if (dim != own && scale.size(dim) != 1 && scale.layout().strides[dim] != 0) return std::nullopt;
  }
  const Sym vector =
      scale.view({{scale.size(own)}, {scale.layout().strides[own]}, scale.layout().offset});
  return is_matmul ? vector : extended(vector, scale.rank() - 1);
}

}  // namespace

bool keep_weights_narrow(Graph& graph) {
  return rewrite_gemms(graph, [](PrimitiveEditor& editor, const Node& node) -> std::optional<Sym> {
    const std::optional<Sym> weights = stored_weights(editor, node.inputs()[1]);
    if (!weights) return std::nullopt;
    return with_weights(editor, node, *weights);
  });
}

bool move_weight_scales(Graph& graph) {
  return rewrite_gemms(graph, [](PrimitiveEditor& editor, const Node& node) -> std::optional<Sym> {
    const Value* operand = node.inputs()[1];
    const Node* product = made_by(operand, ScalarOp::kMul);
    if (!product || editor.is_exposed(product->output()) || !is_floating(dtype_of(*operand)))
      return std::nullopt;
    for (const int side : {0, 1}) {
      const std::optional<Sym> stored = stored_weights(editor, product->inputs()[side]);
      const std::optional<Sym> factors =
          PrimitiveEditor::view_like(operand, editor.read(product->inputs()[1 - side]));
      if (!stored || !factors) continue;
      const std::optional<Sym> weights = PrimitiveEditor::view_like(operand, *stored);
      const std::optional<Sym> scale = as_output_scale(node, *factors);
      if (weights && scale && (scale->literal() || PrimitiveEditor::is_weight(*scale)))
        return with_weights(editor, node, *weights) * scale->widened();
    }
    return std::nullopt;
  });
}

}  // namespace fuseline::passes
