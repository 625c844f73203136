// The gradients of losses with respect to their first argument.

#include "ops/families/gradients/gradients.h"
#include "ops/families/losses/losses.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

/// `slope` is the derivative of each term of the loss.
Sym through_reduction(const Sym& grad, const Sym& slope, const Sym& x, int64_t reduction) {
  require(is_floating(x.dtype()), "it needs a floating-point tensor, not {}", name_of(x.dtype()));
  Sym share = grad.to(slope.dtype());
  if (reduction == kMeanLoss) share = share / x.tracer().size(x.layout().numel()).to(slope.dtype());
  return (slope * share).copy(x.dtype(), Layout::row_major(x.sizes()));
}

Sym error_of(const Sym& x, const Sym& target) {
  return x.widened() - target.to(computation_dtype(x.dtype()));
}

Sym smooth_l1_gradient(const Sym& grad, const Sym& x, const Sym& target, int64_t reduction,
                       double beta) {
  const Sym error = error_of(x, target);
  const Sym slope = beta == 0 ? aten("sign", error) : clamp(error / beta, -1, 1);
  return through_reduction(grad, slope, x, reduction);
}

Sym binary_cross_entropy_gradient(const Sym& grad, const Sym& x, const Sym& target,
                                  const OptionalSym& weight, int64_t reduction) {
  constexpr double kLeastVariance = 1e-12F;
  const Sym wide = x.widened();
  const Sym slope = error_of(x, target) / maximum((1 - wide) * wide, kLeastVariance);
  return through_reduction(grad, weight ? slope * weight->to(wide.dtype()) : slope, x, reduction);
}

/// A comparison with each class, in place of a scatter, fuses with the softmax's gradient.
Sym negative_likelihood_gradient(const Sym& grad, const Sym& x, const Sym& target,
                                 const OptionalSym& weight, int64_t reduction,
                                 const IntExpr& ignored, const Sym& total_weight) {
  require(x.rank() > 0 && is_integer(target.dtype()), "it needs scores, and classes as integers");
  const int64_t dim = x.rank() == 1 ? 0 : 1;
  const Shape samples = x.drop({dim}).sizes();
  const Sym classes = (x.rank() == 1 ? target.reshape({}) : target).to(DType::kInt64);
  require(decide_equal(classes.sizes(), samples), "the target must have the sizes {}",
          to_string(samples));
  const Sym counts = differ(classes, x.tracer().size(ignored));

  const bool is_each = reduction == kEachLoss && x.rank() > 1;
  Sym share = -(is_each ? incoming(grad, samples) : grad.reshape({}).widened());
  if (reduction == kMeanLoss) share = share / total_weight.reshape({}).widened();
  if (weight) share = share * pick(weight->widened(), 0, where(counts, classes, 0));
  const Sym each = where(counts, share, 0).unsqueeze(dim);
  return where(equal(positions(x, dim), classes.unsqueeze(dim)), each, 0)
      .copy(x.dtype(), Layout::row_major(x.sizes()));
}

std::string of_loss(std::string_view names, std::string_view rest) {
  return for_each_name(
      names,
      fmt::format(
          "aten::{{0}}_backward(Tensor grad_output, Tensor self, Tensor target, {}) -> Tensor",
          rest));
}

}  // namespace

void add_loss_gradients(Table& table) {
  table.add(of_loss("mse_loss", "int reduction"),
            [](const Sym& grad, const Sym& x, const Sym& target, int64_t reduction) {
              return through_reduction(grad, 2 * error_of(x, target), x, reduction);
            });
  table.add(of_loss("huber_loss", "int reduction, float delta"),
            [](const Sym& grad, const Sym& x, const Sym& target, int64_t reduction, double delta) {
              return through_reduction(grad, clamp(error_of(x, target), -delta, delta), x,
                                       reduction);
            });
  table.add(of_loss("smooth_l1_loss", "int reduction, float beta"), smooth_l1_gradient);
  table.add(of_loss("binary_cross_entropy", "Tensor? weight=None, int reduction=1"),
            binary_cross_entropy_gradient);
  table.add(of_loss("nll_loss nll_loss2d",
                    "Tensor? weight, int reduction, SymInt ignore_index, Tensor total_weight"),
            negative_likelihood_gradient);
}

}  // namespace fuseline::ops
