#include "fuseline/support/ranges.h"
#include "passes/primitive_editor.h"
#include "passes/primitive_passes.h"
#include "passes/quantized_matrix.h"
#include "tensor/guards.h"

namespace fuseline::passes {
namespace {

/// The interpreter takes about a tenth of a second for this many elements.
constexpr int64_t kMaxWork = 1 << 22;

/// Padding may make a weight this much larger. Beyond that, a kernel is faster than a load.
constexpr int64_t kMaxGrowth = 4;

/// A result of more elements than this may not have a wider dtype than what it is made from.
constexpr int64_t kMaxWidened = 1 << 14;

bool is_worth_folding(PrimitiveEditor& editor, const Node& node) {
  int64_t stored = 0;
  int64_t work = 0;
  int widest = 0;
  bool is_quantized = false;
  for (Value* input : node.inputs()) {
    const Sym operand = editor.read(input);
    if (!operand.layout().is_constant()) return false;
    if (operand.literal()) continue;
    if (!PrimitiveEditor::is_weight(operand)) return false;
    widest = std::max(widest, size_of(operand.dtype()));
    is_quantized |= is_quantized_matrix(operand.storage().tensor);
    work += pin(operand.layout().numel());
    stored += std::min(pin(operand.layout().numel()), operand.storage().tensor.span());
  }
  const Layout result = layout_of(*node.output());
  return stored > 0 && work <= kMaxWork && result.is_constant() &&
         pin(result.numel()) <= kMaxGrowth * stored &&
         (size_of(dtype_of(*node.output())) <= widest ||
          (!is_quantized && pin(result.numel()) <= kMaxWidened));
}

}  // namespace

bool fold_weights(Graph& graph) {
  PrimitiveEditor editor(graph);
  bool changed = false;
  for (Node* node : graph.nodes()) {
    if (!node->owner() || node->kind == kView || node->kind == kConstant ||
        editor.is_exposed(node->output()) || !is_worth_folding(editor, *node))
      continue;
    const Primitive primitive = Primitive::of(*node);
    if ((primitive.kind != Primitive::Kind::kMap && primitive.kind != Primitive::Kind::kCat) ||
        can_fail(primitive.op, dtype_of(*node->output())))
      continue;
    editor.move_to(node);
    editor.replace(node->output(), editor.repeat(*node, layout_of(*node->output())));
    changed = true;
  }
  if (changed) dce(graph);
  return changed;
}

}  // namespace fuseline::passes
