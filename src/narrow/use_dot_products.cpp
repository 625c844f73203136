#include <cmath>

#include "narrow/layers.h"
#include "narrow/narrow.h"
#include "ops/notation.h"

namespace fuseline::backend {
namespace {

using namespace ops;

/// Narrow values that stand for `(values - zero) * scale`.
struct NarrowSource {
  Sym values;
  double zero = 0;
  double scale = 1;
};

/// What `value` was widened from, laid out as it is. A shift and then a scale may follow the cast.
std::optional<NarrowSource> source_of(PrimitiveEditor& editor, const Value* value) {
  if (editor.is_exposed(root_of(value))) return std::nullopt;
  std::optional<NarrowSource> source;
  if (const Node* cast = made_by(value, ScalarOp::kCast)) {
    if (editor.is_written(root_of(cast->inputs()[0]))) return std::nullopt;
    source = NarrowSource{editor.read(cast->inputs()[0])};
  }
  for (const ScalarOp op : {ScalarOp::kSub, ScalarOp::kMul}) {
    const Node* node = made_by(value, op);
    const std::optional<Scalar> number =
        node ? editor.read(node->inputs()[1]).literal() : std::nullopt;
    if (!number || dtype_of(*value) != DType::kFloat32) continue;
    source = source_of(editor, node->inputs()[0]);
    if (!source || source->scale != 1 || (op == ScalarOp::kSub && source->zero != 0))
      return std::nullopt;
    (op == ScalarOp::kSub ? source->zero : source->scale) = number->real();
  }
  const std::optional<Sym> values =
      source ? PrimitiveEditor::view_like(value, source->values) : std::nullopt;
  if (!source || !values || PrimitiveEditor::is_weight(*values)) return std::nullopt;
  return NarrowSource{*values, source->zero, source->scale};
}

/// The fastest row that takes any weights of the layer's dtype, or null.
const DotProduct* row_for(const Target& target, const Layer& layer) {
  for (const DotProduct& dot : target.dot_products) {
    if (dot.right == layer.weights.dtype() && layer.channels() % dot.k_step == 0 &&
        !dot.needs_bounded_weights)
      return &dot;
  }
  return nullptr;
}

/// Whether the source has bytes, with a zero among their values, and a scale that keeps sums
/// finite.
bool is_grid_of_bytes(const NarrowSource& source) {
  const DType dtype = source.values.dtype();
  return is_integer(dtype) && size_of(dtype) == 1 && std::abs(source.scale) < 1e20 &&
         Scalar(source.zero).to(dtype).real() == source.zero;
}

/// The bytes are shifted, with their zero, into the range of the row's left operand.
Sym multiply_bytes(PrimitiveEditor& editor, const Layer& layer, const NarrowSource& source,
                   DType left, const QuantizedWeights& weights) {
  const auto zero = static_cast<int>(source.zero);
  const auto lowest = [](DType dtype) { return static_cast<int>(Scalar::lowest(dtype).integer()); };
  const int shift = size_of(left) > 1 ? -zero : lowest(left) - lowest(source.values.dtype());
  const Shape& sizes = source.values.sizes();
  const Sym x = (source.values.to(DType::kInt16) + shift)
                    .copy(left, layer.is_convolution() ? Layout::channels_last(sizes)
                                                       : Layout::row_major(sizes));
  const Sym sums =
      layer.multiply(editor, x, zero + shift, weights).to(dtype_of(*layer.node->output()));
  return source.scale == 1 ? sums : sums * source.scale;
}

}  // namespace

bool use_dot_products(Graph& primitives, const Target& target, WeightStore& store, bool exact) {
  return rewrite_gemms(
      primitives, [&](PrimitiveEditor& editor, const Node& node) -> std::optional<Sym> {
        const std::optional<Layer> layer = as_layer(node, editor);
        const DotProduct* dot = layer ? row_for(target, *layer) : nullptr;
        const DType sums = dtype_of(*node.output());
        const bool has_sums = sums == DType::kInt32 || (sums == DType::kFloat32 && !exact);
        if (!layer || !dot || !has_sums || layer->factors || dtype_of(*node.inputs()[0]) != sums)
          return std::nullopt;
        const std::optional<NarrowSource> source = source_of(editor, node.inputs()[0]);
        if (!source) return std::nullopt;

        if (is_floating(dot->left)) {
          const bool is_plain = source->zero == 0 && source->scale == 1;
          if (!is_plain || source->values.dtype() != dot->left) return std::nullopt;
          // A matmul reads its weights in place. Those of a convolution need their channels
          // innermost.
          const Tensor weights =
              layer->is_convolution()
                  ? store.find_or_quantize({layer->weights, Precision::kBFloat16}, target.cores)
                        .values
                  : layer->weights;
          return layer->multiply(editor, source->values, {weights}, sums);
        }
        if (!is_grid_of_bytes(*source) || layer->channels() * layer->taps() > kLongestSum)
          return std::nullopt;
        return multiply_bytes(
            editor, *layer, *source, dot->left,
            store.find_or_quantize({layer->weights, Precision::kInt8}, target.cores));
      });
}

}  // namespace fuseline::backend
