#include "narrow/narrow.h"

#include <map>
#include <numeric>

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "narrow/activations.h"
#include "narrow/layers.h"
#include "ops/notation.h"

namespace fuseline::backend {
namespace {

using namespace ops;

constexpr int64_t kLongestSumOfWords = INT32_MAX / (Grid::kWordTop * 127);

/// A larger block spreads outliers better, and costs each activation one more addition.
int rotation_of(const Layer& layer) {
  const int64_t block = std::gcd(layer.channels(), 64);
  return layer.is_convolution() || block < 16 ? 1 : static_cast<int>(block);
}

class Narrower {
 public:
  Narrower(PrimitiveEditor& editor, const Narrowing& narrowing)
      : editor_(editor), narrowing_(narrowing) {}

  bool visit(const Layer& layer) {
    if (!gains(layer)) return false;
    Node* node = layer.node->output()->node();
    editor_.move_to(node);
    const bool is_float = narrowing_.precision == Precision::kBFloat16;
    editor_.replace(layer.node->output(), is_float ? in_bfloat16(layer) : in_integers(layer));
    return true;
  }

 private:
  /// The fastest row for the layer's channels that `suits`, or null.
  template <class Test>
  const DotProduct* find_row(const Layer& layer, DType weights, Test suits) const {
    for (const DotProduct& dot : narrowing_.target.dot_products) {
      if (dot.right == weights && layer.channels() % dot.k_step == 0 && suits(dot)) return &dot;
    }
    return nullptr;
  }

  bool has_bfloat16_row(const Layer& layer) const {
    return find_row(layer, DType::kBFloat16, [](const DotProduct&) { return true; }) != nullptr;
  }

  const DotProduct* row_for_4_bits(const Layer& layer) const {
    if (narrowing_.precision != Precision::kInt4 || layer.is_convolution() || layer.is_sensitive ||
        layer.channels() % kNibbleGroup != 0)
      return nullptr;
    return find_row(layer, DType::kInt8, [](const DotProduct& dot) { return !dot.is_matrix(); });
  }

  /// Bounded weights have three times the squared error of others.
  const DotProduct* row_for_8_bits(const Layer& layer) const {
    const bool is_fine = layer.is_sensitive && layer.channels() <= kLongestSumOfWords;
    return find_row(layer, DType::kInt8, [&](const DotProduct& dot) {
      return is_fine ? !dot.needs_bounded_weights : size_of(dot.left) == 1;
    });
  }

  /// The row that takes a pixel in one step, once that has a fourth channel.
  const DotProduct* row_for_pixels() const {
    for (const DotProduct& dot : narrowing_.target.dot_products) {
      if (dot.right == DType::kInt8 && dot.k_step == 4) return &dot;
    }
    return nullptr;
  }

  bool gains(const Layer& layer) const {
    if (layer.is_stem()) return narrowing_.precision != Precision::kBFloat16 && row_for_pixels();
    if (narrowing_.precision != Precision::kBFloat16)
      return layer.channels() * layer.taps() <= kLongestSum;
    if (has_bfloat16_row(layer)) return layer.weights.dtype() != DType::kFloat16;

    // Without instructions for bfloat16, Winograd's method in float32 gains more than the bytes do.
    const bool suits_winograd = layer.taps() == 9 && layer.primitive.window.strides == Dims{1, 1};
    return layer.weights.dtype() == DType::kFloat32 && !suits_winograd;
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
    if (has_bfloat16_row(layer)) {
      x = x.copy(DType::kBFloat16, layer.is_convolution() ? Layout::channels_last(x.sizes())
                                                          : Layout::row_major(x.sizes()));
    }
    const QuantizedWeights weights = quantize({layer.weights, Precision::kBFloat16});
    const Sym sums = layer.multiply(editor_, x, {weights.values}, DType::kFloat32);
    return layer.factors ? sums * layer.by_output(*layer.factors) : sums;
  }

  Sym weight_scale(const Layer& layer, const QuantizedWeights& weights) {
    const Sym scale = editor_.constant(weights.scales);
    return layer.by_output(layer.factors ? scale * *layer.factors : scale);
  }

  Sym in_integers(Layer layer) {
    if (layer.is_stem()) {
      const Sym weights = editor_.constant(layer.weights);
      layer.weights = PrimitiveEditor::elements_of(padded(weights, 3, 0, 1, weights.like(0)));
      return by_row(layer, *row_for_pixels(), Precision::kInt8);
    }
    if (const DotProduct* dot = row_for_4_bits(layer)) return by_row(layer, *dot, Precision::kInt4);
    if (const DotProduct* dot = row_for_8_bits(layer)) return by_row(layer, *dot, Precision::kInt8);
    const QuantizedWeights weights = quantize({layer.weights, Precision::kInt8});
    return layer.multiply(editor_, input_of(layer), {weights.values}, DType::kFloat32) *
           weight_scale(layer, weights);
  }

  Sym by_row(Layer layer, const DotProduct& dot, Precision precision) {
    const int rotation = rotation_of(layer);
    const QuantizedWeights weights =
        quantize({layer.weights, precision, rotation, dot.needs_bounded_weights, rotation == 1});
    auto [x, zero, top, scale] = activations_of(layer, dot.left);
    layer.primitive.has_bounded_weights = dot.needs_bounded_weights;
    if (layer.is_convolution()) {
      scale = scale_of_windows(scale, layer.primitive.window,
                               layout_of(*layer.node->inputs()[1]).sizes);
      x = padded(x, 1, 0, layer.channels() - x.size(1), x.like(zero));
    }
    const Sym sums = layer.multiply(editor_, x, zero, weights);
    return sums.to(DType::kFloat32) * scale * (weight_scale(layer, weights) / top);
  }

  /// Layers with one input, such as the projections before attention, quantise it once.
  QuantizedActivations activations_of(const Layer& layer, DType dtype) {
    const Value* input = layer.node->inputs()[0];
    const std::tuple key{input, dtype, layer.is_convolution(), layer.taps() > 1};
    if (const auto found = quantized_.find(key); found != quantized_.end()) return found->second;

    const Sym x = rotate_blocks(input_of(layer), rotation_of(layer));
    const Grid grid{dtype, rotation_of(layer) > 1 || !lacks_negatives(input)};
    QuantizedActivations result = !layer.is_convolution() ? quantize_along(x, x.rank() - 1, grid)
                                  : layer.taps() == 1     ? quantize_along(x, 1, grid)
                                                          : quantize_images(x, grid);
    if (!layer.is_convolution()) result.values = result.values.contiguous();
    return quantized_.emplace(key, result).first->second;
  }

  PrimitiveEditor& editor_;
  const Narrowing& narrowing_;
  std::map<std::tuple<const Value*, DType, bool, bool>, QuantizedActivations> quantized_;
};

}  // namespace

bool narrow(Graph& primitives, const Narrowing& narrowing) {
  PrimitiveEditor editor(primitives);
  Narrower narrower(editor, narrowing);
  bool changed = false;
  for (const Layer& layer : find_layers(primitives, editor, narrowing.kept))
    changed |= narrower.visit(layer);
  if (!changed) return false;
  passes::cse(primitives);
  passes::dce(primitives);
  return true;
}

}  // namespace fuseline::backend
