#include "narrow/layers.h"

#include <map>
#include <numeric>

#include "ops/notation.h"
#include "passes/origin.h"

namespace fuseline::backend {
namespace {

/// With fewer channels or outputs, quantising the activations costs more than it saves.
constexpr int64_t kLeastChannels = 16;
constexpr int64_t kLeastOutputs = 16;

/// The order that takes a convolution's weight to `[outputs, taps..., channels]`, or back.
Dims weight_order(int64_t rank, bool is_back) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, is_back ? order.end() - 1 : order.begin() + 2, order.end());
  return order;
}

/// Two kinds of matmul are sensitive. One shares its input with another that has at least twice its
/// outputs, as the keys and values of grouped heads do: it is small, and each of its outputs is
/// used several times. The other is a last layer that spreads out widely, as over a vocabulary.
void mark_sensitive(std::vector<Layer>& layers) {
  std::map<const Value*, int64_t> most_outputs;
  const auto input_of = [](const Layer& layer) { return root_of(layer.node->inputs()[0]); };
  for (const Layer& layer : layers) {
    int64_t& most = most_outputs[input_of(layer)];
    most = std::max(most, layer.outputs());
  }
  for (Layer& layer : layers) {
    const bool is_vocabulary = &layer == &layers.back() && layer.outputs() > 6 * layer.channels();
    layer.is_sensitive = !layer.is_convolution() &&
                         (is_vocabulary || 2 * layer.outputs() <= most_outputs[input_of(layer)]);
  }
}

}  // namespace

bool Layer::is_stem() const {
  constexpr int64_t kLeastTaps = 7 * 7;
  constexpr int64_t kMostTaps = 11 * 11;
  return weights.sizes().size() == 4 && channels() == 3 && taps() >= kLeastTaps &&
         taps() <= kMostTaps;
}

Sym Layer::multiply(PrimitiveEditor& editor, const Sym& x, const std::vector<Tensor>& right,
                    DType sums) const {
  std::vector<Sym> operands{x};
  for (const Tensor& tensor : right) {
    const Sym matrix = editor.unfolded(editor.constant(tensor));
    Shape sizes = x.sizes();
    sizes.end()[-2] = matrix.size(-1);
    sizes.back() = outputs();
    operands.push_back(is_convolution() ? matrix.permute(weight_order(matrix.rank(), true))
                                        : matrix.transpose(0, 1).expand(sizes));
  }
  return editor.emit(primitive, operands, sums, layout_of(*node->output()));
}

Sym Layer::multiply(PrimitiveEditor& editor, Sym x, int zero, const QuantizedWeights& right) const {
  using namespace ops;
  // A convolution pads with 0 by itself. Any other value takes a copy.
  Layer padded = *this;
  if (is_convolution() && zero != 0) x = take_padding(x, padded.primitive.window, zero);
  std::vector<Tensor> operands{right.values};
  if (right.group_scales.address()) operands.push_back(right.group_scales);
  const Sym sums = padded.multiply(editor, x, operands, DType::kInt32);
  return zero == 0 ? sums : sums - by_output(editor.constant(right.sums) * zero);
}

std::optional<Layer> as_layer(const Node& node, PrimitiveEditor& editor) {
  const bool is_convolution = is_kind(node, Primitive::Kind::kConvolution);
  if ((!is_convolution && !is_kind(node, Primitive::Kind::kMatmul)) ||
      layout_of(*node.output()).is_surely_empty())
    return std::nullopt;

  Layer layer{&node, Primitive::of(node)};
  Sym weights = editor.read(node.inputs()[1]);
  const Node& maker = *node.inputs()[1]->node();
  if (is_convolution && is_scaled_by_row(maker)) {
    weights = editor.read(maker.inputs()[0]);
    const Sym factors = editor.read(maker.inputs()[1]);
    layer.factors =
        factors.view({{factors.size(0)}, {factors.layout().strides[0]}, factors.layout().offset});
  }
  if (is_convolution) {
    if (weights.size(1) != layout_of(*node.inputs()[0]).sizes[1]) return std::nullopt;
    weights = weights.permute(weight_order(weights.rank(), false));
  } else {
    // One matrix may serve a whole batch.
    while (weights.rank() > 2 && (weights.size(0) == 1 || weights.layout().strides[0] == 0))
      weights = weights.drop({0});
    if (weights.rank() > 2) return std::nullopt;
    weights = weights.transpose(0, 1);
  }
  if (!PrimitiveEditor::is_weight(weights)) return std::nullopt;
  layer.weights = PrimitiveEditor::elements_of(weights);
  return layer;
}

std::vector<Layer> find_layers(Graph& graph, PrimitiveEditor& editor, const std::set<int>& kept) {
  std::vector<Layer> layers;
  for (const Node* node : graph.nodes()) {
    const std::optional<Layer> layer = as_layer(*node, editor);
    if (layer && dtype_of(*node->inputs()[0]) == DType::kFloat32 &&
        is_floating(layer->weights.dtype()) &&
        (layer->channels() >= kLeastChannels || layer->is_stem()) &&
        layer->outputs() >= kLeastOutputs)
      layers.push_back(*layer);
  }
  mark_sensitive(layers);
  std::erase_if(layers, [&](const Layer& layer) {
    return kept.contains(Origin::parse(layer.node->source.scope).place);
  });
  return layers;
}

}  // namespace fuseline::backend
