// Matmuls, losses, and sampling at a grid.

#include "formats/onnx/operators/reductions.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

Term gemm(Operation& op) {
  const auto matrix = [&](size_t index, std::string_view transposes) {
    const Term x = op.input(index);
    return op.flag(transposes) && x.rank() > 1 ? aten("mT", x) : x;
  };
  const auto scaled = [&](const Term& x, double factor) {
    return factor == 1 ? x : cast(x * factor, x.dtype());
  };
  const Term a = matrix(0, "transA");
  const Term product = scaled(aten("matmul", a, matrix(1, "transB")), op.real("alpha", 1));
  const Term bias = op.optional_input(2);
  const double beta = op.real("beta", 1);
  return bias.is_none() || beta == 0 ? product : product + scaled(bias, beta);
}

Term einsum(Operation& op) {
  return cast(aten("einsum", op.text("equation"), op.inputs()), op.input(0).dtype());
}

Term likelihood_loss(Operation& op, const Term& log_probabilities) {
  const Term targets = cast(op.input(1), DType::kInt64);
  const int64_t reduction = op.choice("reduction", {"mean", "none", "sum"});
  const int64_t in_aten = Dims{1, 0, 2}[reduction];
  const Term loss = aten("nll_loss_nd", log_probabilities, targets, op.optional_input(2), in_aten,
                         op.integer("ignore_index", INT64_MIN));
  return loss.knowing(log_probabilities.dtype(), in_aten == 0 ? targets.rank() : 0);
}

Term cross_entropy_loss(Operation& op) {
  const Term log_probabilities = log_softmax(op.input(0), 1);
  return Terms{likelihood_loss(op, log_probabilities), log_probabilities};
}

/// Operator set 20 has renamed the modes.
Term grid_sample(Operation& op) {
  const int64_t mode = op.version() < 20 ? op.choice("mode", {"bilinear", "nearest", "bicubic"})
                                         : op.choice("mode", {"linear", "nearest", "cubic"});
  const int64_t padding = op.choice("padding_mode", {"zeros", "border", "reflection"});
  return aten("grid_sampler", op.input(0), op.input(1), mode, padding, op.flag("align_corners"));
}

Term affine_grid(Operation& op) {
  const Terms sizes = integers_in(op.input(1));
  return aten("affine_grid_generator", op.input(0), sizes, op.flag("align_corners"))
      .knowing(op.input(0).dtype(), std::ssize(sizes));
}

}  // namespace

void add_layers(Translations& table) {
  table.add("MatMul", [](Operation& op) {
    return aten("matmul", op.input(0), op.input(1)).knowing({op.input(0).facts.dtype});
  });
  table.add("Gemm", gemm, Translations::kKeepsType);
  table.add("Einsum", einsum);
  table.add(
      "NegativeLogLikelihoodLoss", [](Operation& op) { return likelihood_loss(op, op.input(0)); },
      Translations::kWidens);
  table.add("SoftmaxCrossEntropyLoss", cross_entropy_loss, Translations::kWidens);
  table.add("GridSample", grid_sample, Translations::kKeepsType | Translations::kWidens);
  table.add("AffineGrid", affine_grid, Translations::kWidens);
}

}  // namespace fuseline::onnx
