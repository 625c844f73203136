#include "narrow/narrow.h"

#include <map>
#include <numeric>

#include "fuseline/passes/passes.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "narrow/activations.h"
#include "ops/notation.h"
#include "passes/origin.h"
#include "passes/primitive_editor.h"
#include "tensor/guards.h"

namespace fuseline {

Precision precision_named(std::string_view name) {
  require(name == "bfloat16" || name == "int8",
          "the precision must be 'bfloat16' or 'int8', not '{}'", name);
  return name == "int8" ? Precision::kInt8 : Precision::kBFloat16;
}

namespace backend {
namespace {

using namespace ops;

/// With fewer channels or outputs, quantising the activations costs more than it saves.
constexpr int64_t kLeastChannels = 16;
constexpr int64_t kLeastOutputs = 16;

/// No sum of this many products of bytes overflows an int32.
constexpr int64_t kLongestSum = 1 << 16;

/// A matmul or a convolution whose weights are known.
struct Layer {
  Node* node;
  Primitive primitive;
  Tensor weights;              ///< As `[outputs, taps..., channels]`.
  std::optional<Sym> factors;  ///< A folded norm's, one for each output.

  bool is_convolution() const { return primitive.kind == Primitive::Kind::kConvolution; }
  int64_t channels() const { return weights.sizes().back(); }
  int64_t taps() const { return weights.numel() / weights.sizes()[0] / channels(); }
};

/// The order that takes a convolution's weight to `[outputs, taps..., channels]`, or back.
Dims weight_order(int64_t rank, bool is_back) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, is_back ? order.end() - 1 : order.begin() + 2, order.end());
  return order;
}

class Narrower {
 public:
  Narrower(Graph& graph, const Narrowing& narrowing) : editor_(graph), narrowing_(narrowing) {}

  bool visit(Node* node) {
    const std::optional<Layer> layer = as_layer(node);
    if (!layer || !gains(*layer)) return false;
    editor_.move_to(node);
    const Sym result =
        narrowing_.precision == Precision::kInt8 ? in_int8(*layer) : in_bfloat16(*layer);
    editor_.replace(node->output(), result);
    return true;
  }

 private:
  std::optional<Layer> as_layer(Node* node) {
    const bool is_convolution = is_kind(*node, Primitive::Kind::kConvolution);
    if ((!is_convolution && !is_kind(*node, Primitive::Kind::kMatmul)) ||
        dtype_of(*node->inputs()[0]) != DType::kFloat32 ||
        layout_of(*node->output()).is_surely_empty() ||
        narrowing_.kept.contains(Origin::parse(node->source.scope).place))
      return std::nullopt;

    Layer layer{node, Primitive::of(*node)};
    Sym weights = editor_.read(node->inputs()[1]);
    const Node& maker = *node->inputs()[1]->node();
    if (is_convolution && is_scaled_by_row(maker)) {
      weights = editor_.read(maker.inputs()[0]);
      const Sym factors = editor_.read(maker.inputs()[1]);
      layer.factors =
          factors.view({{factors.size(0)}, {factors.layout().strides[0]}, factors.layout().offset});
    }
    if (is_convolution) {
      if (weights.size(1) != layout_of(*node->inputs()[0]).sizes[1]) return std::nullopt;
      weights = weights.permute(weight_order(weights.rank(), false));
    } else {
      // One matrix may serve a whole batch.
      while (weights.rank() > 2 && (weights.size(0) == 1 || weights.layout().strides[0] == 0))
        weights = weights.drop({0});
      if (weights.rank() > 2) return std::nullopt;
      weights = weights.transpose(0, 1);
    }
    if (!PrimitiveEditor::is_weight(weights) || !is_floating(weights.dtype())) return std::nullopt;
    layer.weights = PrimitiveEditor::elements_of(weights);
    return layer;
  }

  /// Only a row that takes bytes as they are is worth quantising the activations for.
  const DotProduct* dot_product(const Layer& layer, DType dtype) const {
    const DotProduct* dot = narrowing_.target.dot_product(dtype, layer.channels());
    return dot && size_of(dot->left) == size_of(dtype) ? dot : nullptr;
  }

  bool gains(const Layer& layer) const {
    if (layer.channels() < kLeastChannels || layer.weights.sizes()[0] < kLeastOutputs) return false;
    if (narrowing_.precision == Precision::kInt8)
      return layer.channels() * layer.taps() <= kLongestSum;

    // Without instructions for bfloat16, Winograd's method in float32 gains more than the bytes do.
    const Primitive::Window& window = layer.primitive.window;
    const bool suits_winograd = layer.taps() == 9 && window.strides == Dims{1, 1};
    if (dot_product(layer, DType::kBFloat16)) return layer.weights.dtype() != DType::kFloat16;
    return layer.weights.dtype() == DType::kFloat32 && !suits_winograd;
  }

  /// The layer's primitive on other operands. The weights are `[outputs, taps..., channels]`.
  Sym multiply(const Layer& layer, const Primitive& primitive, const Sym& x, const Tensor& weights,
               DType sums) {
    Sym right = editor_.unfolded(editor_.constant(weights));
    if (layer.is_convolution()) {
      right = right.permute(weight_order(right.rank(), true));
    } else {
      Shape sizes = x.sizes();
      sizes.end()[-2] = layer.channels();
      sizes.back() = weights.sizes()[0];
      right = right.transpose(0, 1).expand(sizes);
    }
    return editor_.emit(primitive, {x, right}, sums, layout_of(*layer.node->output()));
  }

  /// A vector with an element for each output, so that it broadcasts against the layer's result.
  static Sym by_output(const Layer& layer, const Sym& vector) {
    return extended(vector, std::ssize(layer.weights.sizes()) - 1);
  }

  Sym input_of(const Layer& layer) {
    const Sym x = editor_.read(layer.node->inputs()[0]);
    return PrimitiveEditor::is_weight(x) ? editor_.unfolded(x) : x;
  }

  QuantizedWeights quantize(const Quantization& request) const {
    return narrowing_.store.find_or_quantize(request, narrowing_.target.cores);
  }

  Sym in_bfloat16(const Layer& layer) {
    Sym x = input_of(layer);
    if (dot_product(layer, DType::kBFloat16)) {
      x = x.copy(DType::kBFloat16, layer.is_convolution() ? Layout::channels_last(x.sizes())
                                                          : Layout::row_major(x.sizes()));
    }
    const Sym sums = multiply(layer, layer.primitive, x,
                              quantize({layer.weights, DType::kBFloat16}).values, DType::kFloat32);
    return layer.factors ? sums * by_output(layer, *layer.factors) : sums;
  }

  Sym weight_scale(const Layer& layer, const QuantizedWeights& weights) {
    const Sym scale = editor_.constant(weights.scales);
    return by_output(layer, layer.factors ? scale * *layer.factors : scale);
  }

  Sym in_int8(const Layer& layer) {
    const DotProduct* dot = dot_product(layer, DType::kInt8);
    if (!dot) {
      const QuantizedWeights weights = quantize({layer.weights, DType::kInt8});
      return multiply(layer, layer.primitive, input_of(layer), weights.values, DType::kFloat32) *
             weight_scale(layer, weights);
    }

    const bool rotates = !layer.is_convolution() && layer.channels() % kRotatedBlock == 0;
    const int rotation = rotates ? kRotatedBlock : 1;
    const QuantizedWeights weights =
        quantize({layer.weights, DType::kInt8, rotation, dot->needs_bounded_weights, !rotates});
    auto [x, zero, top, scale] = activations_of(layer, dot->left, rotation);
    Primitive primitive = layer.primitive;
    primitive.has_bounded_weights = dot->needs_bounded_weights;
    if (layer.is_convolution()) {
      scale = scale_of_windows(scale, primitive.window, layout_of(*layer.node->inputs()[1]).sizes);
      if (zero != 0) x = take_padding(x, primitive.window, zero);
    }

    Sym sums = multiply(layer, primitive, x, weights.values, DType::kInt32);
    if (zero != 0) sums = sums - by_output(layer, editor_.constant(weights.sums) * zero);
    return sums.to(DType::kFloat32) * scale * (weight_scale(layer, weights) / top);
  }

  /// Layers with one input, such as the projections before attention, quantise it once.
  QuantizedActivations activations_of(const Layer& layer, DType dtype, int rotation) {
    const Value* input = layer.node->inputs()[0];
    const std::tuple key{input, layer.is_convolution(), layer.taps() > 1};
    if (const auto found = quantized_.find(key); found != quantized_.end()) return found->second;

    const Sym x = input_of(layer);
    const Grid grid{dtype, rotation > 1 || !lacks_negatives(input)};
    QuantizedActivations result =
        !layer.is_convolution() ? quantize_along(rotation > 1 ? rotate_blocks(x) : x, x.rank() - 1, grid)
        : layer.taps() == 1     ? quantize_along(x, 1, grid)
                                : quantize_images(x, grid);
    if (!layer.is_convolution()) result.values = result.values.contiguous();
    return quantized_.emplace(key, result).first->second;
  }

  PrimitiveEditor editor_;
  const Narrowing& narrowing_;
  std::map<std::tuple<const Value*, bool, bool>, QuantizedActivations> quantized_;
};

}  // namespace

bool narrow(Graph& primitives, const Narrowing& narrowing) {
  Narrower narrower(primitives, narrowing);
  bool changed = false;
  for (Node* node : primitives.nodes()) changed |= node->owner() && narrower.visit(node);
  if (!changed) return false;
  passes::cse(primitives);
  passes::dce(primitives);
  return true;
}

}  // namespace backend
}  // namespace fuseline
