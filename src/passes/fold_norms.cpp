#include <cmath>

#include "fuseline/support/ranges.h"
#include "ops/notation.h"
#include "passes/primitive_editor.h"
#include "passes/primitive_passes.h"
#include "tensor/guards.h"

namespace fuseline::passes {
namespace {

using namespace ops;
using enum ScalarOp;

/// Beside a sum of this many products, one more costs nothing. So the scale is applied to the sum,
/// and the packed weights can stand in for the originals.
constexpr int64_t kLeastUnscaledK = 256;

/// Follows the maps after a convolution for as long as they amount to `scale * x + shift`.
class Chain {
 public:
  Chain(PrimitiveEditor& editor, Value* start)
      : end(start),
        scale(by_channel(editor, start, 1)),
        shift(by_channel(editor, start, 0)),
        editor_(editor) {
    while (!editor.is_exposed(end) && sole_user(end) && follow(*sole_user(end)))
      end = sole_user(end)->output();
  }

  Value* end;
  Sym scale;  ///< Vectors of float64.
  Sym shift;
  bool scales = false;

 private:
  static Sym by_channel(PrimitiveEditor& editor, const Value* start, double value) {
    const int64_t channels = pin(layout_of(*start).sizes[1]);
    return editor.constant(
        Tensor::from(DType::kFloat64, {channels}, std::vector<Scalar>(channels, value)));
  }

  std::optional<Sym> as_vector(Value* value) const {
    const Sym x = editor_.read(value);
    if (x.literal()) return editor_.literal(x.literal()->to(DType::kFloat64));
    Layout layout{scale.sizes(), {0}, x.layout().offset};
    for (int64_t dim = 0; dim < x.rank(); ++dim) {
      if (dim == 1) layout.strides[0] = x.layout().strides[dim];
      if (dim != 1 && x.size(dim) != 1 && x.layout().strides[dim] != 0) return std::nullopt;
    }
    if (!PrimitiveEditor::is_weight(x.view(layout))) return std::nullopt;
    return x.view(layout).to(DType::kFloat64);
  }

  bool follow(const Node& node) {
    if (node.kind == kView || dtype_of(*node.output()) != dtype_of(*end)) return false;
    const Primitive primitive = Primitive::of(node);
    const ScalarOp op = primitive.op;
    if (primitive.kind != Primitive::Kind::kMap || op == kWhere || op > kDiv ||
        (node.inputs()[0] != end && op != kAdd && op != kMul))
      return false;
    std::vector<Sym> others;
    for (Value* input : node.inputs()) {
      if (input == end) continue;
      const std::optional<Sym> vector = as_vector(input);
      if (!vector) return false;
      others.push_back(*vector);
    }

    if (op == kMul || op == kDiv || op == kFma) {
      scale = apply(op == kDiv ? kDiv : kMul, {scale, others[0]});
      scales = true;
    }
    others.insert(others.begin(), shift);
    shift = fuseline::apply(op, others);
    return true;
  }

  PrimitiveEditor& editor_;
};

bool is_finite(const Sym& weight) {
  return all_of(PrimitiveEditor::elements_of(weight).values(),
                [](const Scalar& value) { return std::isfinite(value.real()); });
}

}  // namespace

bool fold_norms(Graph& graph) {
  PrimitiveEditor editor(graph);
  bool changed = false;
  for (Node* node : graph.nodes()) {
    if (!node->owner() || !is_kind(*node, Primitive::Kind::kConvolution)) continue;
    const DType dtype = dtype_of(*node->output());
    const Sym weight = editor.read(node->inputs()[1]);
    if (!is_floating(dtype) || weight.dtype() != dtype || !PrimitiveEditor::is_weight(weight))
      continue;

    editor.move_to(node);
    const Chain chain(editor, node->output());
    const Sym scale = chain.scale.to(dtype);
    const Sym shift = chain.shift.to(dtype);
    if (!chain.scales || !is_finite(scale) || !is_finite(shift)) continue;

    const Sym input = editor.read(node->inputs()[0]);
    const auto convolve = [&](const Sym& filters) {
      return editor.emit(Primitive::of(*node), {input, filters}, dtype, layout_of(*node->output()));
    };
    const Sym bias = extended(shift, weight.rank() - 1);
    if (pin(weight.layout().numel()) >= kLeastUnscaledK * pin(weight.size(0))) {
      const Sym sums = convolve(editor.unfolded(weight));
      editor.replace(chain.end, apply(kFma, {sums, extended(scale, weight.rank() - 1), bias}));
    } else {
      // The weights are multiplied as they are packed, which spares a copy of them.
      const Sym factors = editor.unfolded(extended(scale, weight.rank()));
      editor.replace(chain.end, convolve(editor.unfolded(weight) * factors) + bias);
    }
    changed = true;
  }
  if (changed) dce(graph);
  return changed;
}

}  // namespace fuseline::passes
