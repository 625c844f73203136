#pragma once

// The layers that a precision can apply to.

#include <optional>
#include <set>
#include <vector>

#include "packing/quantizer.h"
#include "passes/primitive_editor.h"

namespace fuseline::backend {

/// A matmul, or a convolution without groups, whose weights are known.
struct Layer {
  const Node* node;
  Primitive primitive;
  Tensor weights;              ///< As `[outputs, taps..., channels]`.
  std::optional<Sym> factors;  ///< A folded norm's, one for each output.

  /// Its errors are likely to cost much, beside what a finer grid for it costs.
  bool is_sensitive = false;

  bool is_convolution() const { return primitive.kind == Primitive::Kind::kConvolution; }
  int64_t outputs() const { return weights.sizes().front(); }
  int64_t channels() const { return weights.sizes().back(); }
  int64_t taps() const { return weights.numel() / outputs() / channels(); }

  /// Whether it is a convolution of colour pixels whose wide window makes up for its few channels.
  bool is_stem() const;

  /// A vector with an element for each output, so that it broadcasts against the result.
  Sym by_output(const Sym& vector) const {
    return extended(vector, std::ssize(weights.sizes()) - 1);
  }

  /// The layer on other operands. Each of `right` is `[outputs, taps..., channels]`.
  Sym multiply(PrimitiveEditor& editor, const Sym& x, const std::vector<Tensor>& right,
               DType sums) const;

  /// The layer on integers `x` that stand for their difference from `zero`.
  Sym multiply(PrimitiveEditor& editor, Sym x, int zero, const QuantizedWeights& right) const;
};

/// No sum of this many products of bytes overflows an int32.
inline constexpr int64_t kLongestSum = 1 << 16;

std::optional<Layer> as_layer(const Node& node, PrimitiveEditor& editor);

/// Those of floats that are large enough to gain, in order. `kept` has the places of the ATen nodes
/// whose layers are left out.
std::vector<Layer> find_layers(Graph& graph, PrimitiveEditor& editor, const std::set<int>& kept);

}  // namespace fuseline::backend
